package io.ctxpool;

/** Scopes' allocators in the native library. */
final class NativeAllocator {
  private NativeAllocator() {}

  static native long open(long scope, int device);

  static native long id(long allocator);

  static native long functions();

  static native long mostForARun(long allocator);

  static native long partitionStream(long allocator);

  static native long run(
      long caller,
      long pool,
      long token,
      long allocator,
      long loadBytes,
      long[] reads,
      long[] writes,
      LibraryCall<?> call);

  static native void tearDown(long caller, long allocator, LibraryCall<?> teardown);

  static native void forget(long allocator);
}
