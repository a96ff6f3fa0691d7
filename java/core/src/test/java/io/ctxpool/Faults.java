package io.ctxpool;

/** Fault injection, by a runtime's handle, for one that was opened with {@code open(true)}. */
final class Faults {
  private Faults() {}

  /** The calls to one method of the driver, or with null to all. */
  static native long calls(long runtime, String method);

  static native int[] openedDevices(long runtime);

  static native long mappedBytes(long runtime, int device);

  static native long injected(long runtime);

  /** Fails the nth driver call from now, counting from 1. */
  static native void failNth(long runtime, long n);

  /** Makes every call to a driver method wait until {@link #heal}. */
  static native void hold(long runtime, String method);

  static native void heal(long runtime);

  static native void poison(long runtime, int device);

  /** Refuses every allocator's runs from their nth allocation on. 0 ends that. */
  static native void refuseFrom(long nth);

  static native void panic();
}
