package io.ctxpool.onnxruntime;

/**
 * The parts of ONNX Runtime's C API that its Java binding lacks, in ctxpool's native library. The
 * arguments are addresses, and are not checked.
 */
final class NativeOrt {
  private NativeOrt() {}

  static native long memoryInfo(long api, int ordinal);

  static native long adapter(long memoryInfo, long allocator);

  static native void recycle(long adapter);

  static native void register(long api, long environment, long adapter);

  static native void unregister(long api, long environment, long adapter);

  static native void beginRun(long api, long options);

  static native boolean endRun();

  static native long tensor(
      long api, long memoryInfo, long address, long bytes, long[] shape, int elementType);

  static native long copyOptions(long api, long options, long replaced);
}
