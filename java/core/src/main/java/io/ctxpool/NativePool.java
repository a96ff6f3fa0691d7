package io.ctxpool;

import org.jspecify.annotations.Nullable;

/** Pools in the native library. A token names one lease or binding, and a ticket one wait. */
final class NativePool {
  // How begin() is asked.
  static final int LEASE = 0;
  static final int BOUND = 1;
  static final int ASYNC = 2;
  static final int TRY = 3;

  private NativePool() {}

  /** The number in its pool of a token's context. */
  static int slot(long token) {
    return (int) (token >>> 9) & ((1 << 18) - 1);
  }

  /** Whether the token was the first hold on an idle context, of which there is one at a time. */
  static boolean isFirst(long token) {
    return (token & (1 << 8)) != 0;
  }

  static native long create(
      long runtime,
      String name,
      boolean basic,
      int size,
      int maxSize,
      int growth,
      long timeoutNanos,
      long idleTimeoutNanos,
      int affinity,
      boolean highPriority,
      long overtakingNanos,
      long ageingNanos);

  static native long timeoutNanos(long pool);

  static native int chooseDevice(long pool, long owner);

  static native long quick(long pool, long thread, int device);

  static native long quickIn(long pool, long thread, int device, long scope);

  static native long begin(
      long caller,
      long pool,
      long owner,
      int device,
      int how,
      long @Nullable [] scopes,
      long reserve,
      int priority,
      long timeoutNanos,
      long waiter);

  static native long poll(long pool, long ticket);

  static native long giveUp(long pool, long ticket);

  static native void cancel(long pool, long ticket);

  static native void tear(long pool, long token);

  static native long release(long pool, long token);

  static native boolean reclaim(long pool, long token, boolean leaked);

  static native long[] stats(long pool);

  static native String dump(long pool);

  static native void close(long pool);

  static native void forget(long pool);
}
