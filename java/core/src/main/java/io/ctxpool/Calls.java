package io.ctxpool;

import java.lang.ref.Reference;

/**
 * Makes the native calls that may have to wait: for a checkpoint or a suspension to end, for a
 * scope to wake, or for memory. Waiting inside JNI would pin a virtual thread's carrier. So such a
 * call throws at once, and this class parks or frees memory, and then repeats it.
 *
 * <p>Whatever a call's lambda captures stays reachable until it returns, so a buffer or lease
 * cannot be reclaimed under it.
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

  /** The current thread's id for the native library. A virtual thread's carrier would not do. */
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
