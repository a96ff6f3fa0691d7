package io.ctxpool.bench;

import java.util.Arrays;

/** Wall-clock timing, in seconds, for work that is too long or too stateful for JMH. */
final class Timing {
  interface Work {
    void run() throws Exception;
  }

  interface Measurement {
    double take() throws Exception;
  }

  private Timing() {}

  static double since(long nanoTime) {
    return (System.nanoTime() - nanoTime) / 1e9;
  }

  static double seconds(Work work) throws Exception {
    long start = System.nanoTime();
    work.run();
    return since(start);
  }

  /** Takes a measurement {@code count} times, and gives the results in order. */
  static double[] repeat(int count, Measurement measurement) throws Exception {
    double[] results = new double[count];
    for (int i = 0; i < count; i++) {
      results[i] = measurement.take();
    }
    return results;
  }

  static double median(double... values) {
    double[] sorted = values.clone();
    Arrays.sort(sorted);
    return (sorted[(sorted.length - 1) / 2] + sorted[sorted.length / 2]) / 2;
  }

  /** The value that this fraction of them is no more than. NaN if there are none. */
  static double percentile(double fraction, double... values) {
    double[] sorted = values.clone();
    Arrays.sort(sorted);
    return sorted.length == 0 ? Double.NaN : sorted[(int) (fraction * (sorted.length - 1))];
  }

  /** The median of all but the first, which pays for whatever is set up on first use. */
  static double warmMedian(double... values) {
    return median(warm(values));
  }

  static double[] warm(double... values) {
    return Arrays.copyOfRange(values, 1, values.length);
  }
}
