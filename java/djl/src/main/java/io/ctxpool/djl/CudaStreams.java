package io.ctxpool.djl;

import ai.djl.engine.EngineException;
import com.sun.jna.Native;

/** Orders two CUDA streams through the driver, since libtorch's C functions have no events. */
final class CudaStreams {
  private static final int CU_EVENT_DISABLE_TIMING = 2;

  static {
    Native.register(CudaStreams.class, "libcuda.so.1");
  }

  private CudaStreams() {}

  /**
   * Puts what {@code later} gets from now on behind what {@code earlier} has now. The host does not
   * wait. The streams' CUDA context must be current.
   */
  static void order(long earlier, long later) {
    long[] event = new long[1];
    check("cuEventCreate", cuEventCreate(event, CU_EVENT_DISABLE_TIMING));
    try {
      check("cuEventRecord", cuEventRecord(event[0], earlier));
      check("cuStreamWaitEvent", cuStreamWaitEvent(later, event[0], 0));
    } finally {
      // The driver keeps the event for as long as the wait needs it.
      cuEventDestroy_v2(event[0]);
    }
  }

  private static void check(String call, int status) {
    if (status != 0) {
      throw new EngineException(call + " failed with CUDA error " + status);
    }
  }

  private static native int cuEventCreate(long[] event, int flags);

  private static native int cuEventRecord(long event, long stream);

  private static native int cuStreamWaitEvent(long stream, long event, int flags);

  private static native int cuEventDestroy_v2(long event);
}
