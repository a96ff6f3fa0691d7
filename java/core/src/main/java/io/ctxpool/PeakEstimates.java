package io.ctxpool;

import java.util.concurrent.atomic.AtomicLongArray;

/** The memory that a library's runs have needed, by the size of their work. */
final class PeakEstimates {
  /** Sizes within a power of two fall into this many classes. */
  private static final int STEPS = 4;

  private final AtomicLongArray peaks = new AtomicLongArray(Long.SIZE * STEPS);

  /**
   * The highest peak among runs of about this size, or else of the nearest smaller ones. Too low a
   * guess costs another try; too high a one would keep other runs out.
   */
  long expected(long size) {
    for (int at = classOf(size); at >= 0; at--) {
      long peak = peaks.get(at);
      if (peak > 0) {
        return peak;
      }
    }
    return 0;
  }

  void record(long size, long peak) {
    if (peak > peaks.get(classOf(size))) {
      peaks.accumulateAndGet(classOf(size), peak, Math::max);
    }
  }

  private static int classOf(long size) {
    return (int) (STEPS * Math.log1p((double) size) / Math.log(2));
  }
}
