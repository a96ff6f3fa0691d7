package io.ctxpool.djl;

import ai.djl.engine.EngineException;
import com.sun.jna.Native;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** The calls of the CUDA driver that libtorch's C functions have no counterpart for. */
final class CudaDriver {
  private static final int CU_EVENT_DISABLE_TIMING = 2;

  private static final Set<Integer> KEPT = ConcurrentHashMap.newKeySet();

  static {
    Native.register(CudaDriver.class, "libcuda.so.1");
  }

  private CudaDriver() {}

  /**
   * Keeps a card's primary context for the life of the process. PyTorch's caches count on that, but
   * in a block it finds the context current already, and the runtime that made it may close.
   */
  static void keepPrimaryContext(int ordinal) {
    if (KEPT.add(ordinal)) {
      int[] card = new int[1];
      check("cuDeviceGet", cuDeviceGet(card, ordinal));
      check("cuDevicePrimaryCtxRetain", cuDevicePrimaryCtxRetain(new long[1], card[0]));
    }
  }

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

  private static native int cuDeviceGet(int[] card, int ordinal);

  private static native int cuDevicePrimaryCtxRetain(long[] context, int card);

  private static native int cuEventCreate(long[] event, int flags);

  private static native int cuEventRecord(long event, long stream);

  private static native int cuStreamWaitEvent(long stream, long event, int flags);

  private static native int cuEventDestroy_v2(long event);
}
