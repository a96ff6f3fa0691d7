package io.ctxpool;

/** Evictable scopes in the native library. A {@code future} is an id from {@link Events#future}. */
final class NativeResidency {
  private NativeResidency() {}

  static native int residency(long scope);

  static native int home(long scope, boolean evictableOnly);

  static native long[] stats(long scope);

  static native void prefetch(long caller, long scope, long future);

  static native void evict(long caller, long scope, long future);

  static native void pin(long caller, long scope, long future);

  static native void unpin(long scope);
}
