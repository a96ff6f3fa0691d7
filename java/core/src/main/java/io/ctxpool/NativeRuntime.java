package io.ctxpool;

/** Runtimes, devices and scopes in the native library. {@code caller} is {@link Calls#caller}. */
final class NativeRuntime {
  private NativeRuntime() {}

  static native long open(String[] chosen, String[] properties, Hooks hooks, boolean faulty);

  static native long[] facts(long runtime);

  static native String[] deviceNames(long runtime);

  static native void checkMayCut(long caller, long runtime);

  static native void close(long runtime);

  static native long trim(long caller, long runtime);

  static native long freeBytes(long caller, long runtime, int device);

  static native long[] memoryStats(long runtime, int device);

  static native long rootScope(long runtime);

  static native long scope(long parent, String name);

  static native long scopeWith(long parent, String name, boolean evictable, boolean drainDevice);

  static native long[] scopes(long scope);

  static native String scopeName(long scope);

  static native long scopeBytes(long scope);

  static native void stopWaiting(long caller, long runtime);

  static native boolean isScopeClosed(long scope);

  static native void closeScope(long scope);

  static native void forgetScope(long scope);

  static native long allocate(
      long caller,
      long scope,
      String name,
      int device,
      int dtype,
      long[] shape,
      boolean zeros,
      boolean orGet);

  static native long buffer(long scope, String name);

  static native long[] buffers(long scope);
}
