package io.ctxpool;

import java.time.Duration;

/** The figures of one evictable scope, or the sum of several. */
public final class ResidencyStats {
  private final long[] figures;

  ResidencyStats(long[] figures) {
    this.figures = figures;
  }

  /** Leases that found their scope on the device. */
  public long hits() {
    return figures[0];
  }

  /** Acquires and calls that had to wait for it. */
  public long misses() {
    return figures[1];
  }

  /** The sum of those waits. */
  public Duration waitTime() {
    return Duration.ofNanos(figures[2]);
  }

  /** Moves on to the device. */
  public long wakes() {
    return figures[3];
  }

  /** Moves off the device. */
  public long evictions() {
    return figures[4];
  }

  /** The bytes that evictions copied. An unchanged scope leaves with no copy. */
  public long copiedBytes() {
    return figures[5];
  }

  /** How many of the scopes are there now. */
  public long scopes(Residency residency) {
    return figures[6 + place(residency)];
  }

  /** The bytes in those scopes' buffers. */
  public long bytes(Residency residency) {
    return figures[9 + place(residency)];
  }

  private static int place(Residency residency) {
    return switch (residency) {
      case DEVICE -> 0;
      case HOST -> 1;
      case DISK -> 2;
    };
  }

  @Override
  public String toString() {
    return "device=%d, host=%d, disk=%d, hits=%d, misses=%d, waitTime=%s, wakes=%d, evictions=%d"
        .formatted(
            figures[6], figures[7], figures[8], hits(), misses(), waitTime(), wakes(), evictions());
  }
}
