package io.ctxpool;

/** Recorders and recordings in the native library. */
final class NativeRecording {
  private NativeRecording() {}

  static native long begin(long runtime, int device);

  static native void copy(long caller, long recorder, long from, long to);

  static native void zero(long caller, long recorder, long buffer);

  static native long temporary(long caller, long recorder, int dtype, long[] shape);

  static native long finish(long recorder, long[] used);

  static native void run(long caller, long pool, long token, long recording, long[] bindings);

  static native void forget(long recording);
}
