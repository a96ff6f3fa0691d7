package io.ctxpool;

import java.lang.ref.Reference;

/**
 * Makes native calls that pass the gate, and does their waiting in Java: for a cut or a suspension
 * to end, and for memory to be freed.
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

  private final MemoryPressure pressure;

  Calls(MemoryPressure pressure) {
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
    while (true) {
      long gate = Events.gateChanges();
      long progress = MemoryPressure.progress();
      try {
        return call.run(caller());
      } catch (Errors.Blocked blocked) {
        Events.awaitGateChange(gate);
      } catch (OutOfDeviceMemoryException shortage) {
        step =
            shortage.device < 0
                ? MemoryPressure.GIVE_UP
                : pressure.step(shortage.device, shortage.bytes, step, progress);
        if (step == MemoryPressure.GIVE_UP) {
          throw shortage;
        }
      } finally {
        Reference.reachabilityFence(call);
      }
    }
  }
}
