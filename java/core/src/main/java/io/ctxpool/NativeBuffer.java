package io.ctxpool;

import java.nio.ByteBuffer;
import org.jspecify.annotations.Nullable;

/** Device buffers and pinned buffers in the native library. */
final class NativeBuffer {
  private NativeBuffer() {}

  static native long allocate(
      long caller, long runtime, int device, int dtype, long[] shape, boolean zeros);

  static native long reuse(
      long caller, long runtime, int device, int dtype, int rank, long a, long b, long c, long d);

  static native long[] describe(long buffer);

  static native @Nullable String name(long buffer);

  static native long address(long caller, long buffer);

  static native long retain(long caller, long buffer, boolean forInterop);

  static native long retainedAddress(long retained);

  static native void forgetRetained(long retained);

  static native boolean isOpen(long buffer);

  static native long slice(long buffer, long fromRow, long rows);

  static native long reshape(long buffer, long[] shape);

  static native void forget(long buffer, boolean close);

  static native void closeAll(long[] buffers);

  static native void reclaim(long buffer);

  static native long allocatePinned(long caller, long runtime, int device, long bytes);

  static native long retainPinned(long pinned);

  static native ByteBuffer view(long pinned, long offset, int length);

  static native void forgetPinned(long pinned, boolean close);
}
