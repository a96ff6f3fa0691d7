package io.ctxpool;

import java.lang.ref.Reference;

/**
 * Makes native calls that pass the gate, and does their waiting in Java: for a cut or a suspension
 * to end, for a scope to wake, and for memory to be freed.
 *
 * <p>A call is repeated after each wait. Whatever its lambda captures stays reachable until it
 * returns, so a buffer or lease cannot be reclaimed under it.
 */
final class Calls {
  interface Call {
    void run(long caller);
  }

  interface LongCall {
    long run(long caller);
  }

  private final long runtime;
  private final MemoryPressure pressure;

  Calls(long runtime, MemoryPressure pressure) {
    this.runtime = runtime;
    this.pressure = pressure;
  }

  /** Who the native library takes the current thread for, whichever carrier it is on. */
  @SuppressWarnings("deprecation") // threadId() needs JDK 19.
  static long caller() {
    return Thread.currentThread().getId();
  }

  void run(Call call) {
    get(
        caller -> {
          call.run(caller);
          return 0;
        });
  }

  long get(LongCall call) {
    int step = 0;
    boolean waited = false;
    try {
      while (true) {
        long gate = Events.gateChanges();
        long progress = MemoryPressure.progress();
        try {
          return call.run(caller());
        } catch (Errors.Blocked blocked) {
          waited = true;
          Events.awaitGateChange(gate);
        } catch (OutOfDeviceMemoryException shortage) {
          step =
              shortage.device < 0
                  ? MemoryPressure.GIVE_UP
                  : pressure.step(
                      shortage.device, shortage.bytes, step, progress, /* willWait= */ false);
          if (step == MemoryPressure.GIVE_UP) {
            throw shortage;
          }
        }
      }
    } finally {
      if (waited) {
        NativeRuntime.stopWaiting(caller(), runtime);
      }
      Reference.reachabilityFence(call);
    }
  }
}
