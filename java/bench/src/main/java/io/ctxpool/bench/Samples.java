package io.ctxpool.bench;

import java.util.Arrays;
import java.util.function.DoubleUnaryOperator;
import java.util.stream.DoubleStream;

/** Measurements of one thing, in the order in which they were taken. A skipped peer has none. */
final class Samples {
  private final double[] values;

  private Samples(double[] values) {
    this.values = values;
  }

  static Samples of(double... values) {
    return new Samples(Arrays.stream(values).filter(value -> !Double.isNaN(value)).toArray());
  }

  static Samples take(int count, Timing.Measurement measurement) throws Exception {
    double[] values = new double[count];
    for (int i = 0; i < count; i++) {
      values[i] = measurement.take();
    }
    return of(values);
  }

  static Samples seconds(int count, Timing.Work work) throws Exception {
    return take(count, () -> Timing.seconds(work));
  }

  Samples and(Samples more) {
    return of(DoubleStream.concat(Arrays.stream(values), Arrays.stream(more.values)).toArray());
  }

  Samples map(DoubleUnaryOperator change) {
    return of(Arrays.stream(values).map(change).toArray());
  }

  Samples times(double factor) {
    return map(value -> value * factor);
  }

  /** Turns times into rates of this much work, or rates into times. */
  Samples per(double work) {
    return map(value -> work / value);
  }

  /** The first, which pays for whatever is set up on first use. */
  Samples first() {
    return of(Arrays.stream(values).limit(1).toArray());
  }

  /** All but the first. */
  Samples warm() {
    return after(1);
  }

  Samples after(int count) {
    return of(Arrays.stream(values).skip(count).toArray());
  }

  int count() {
    return values.length;
  }

  double median() {
    return percentile(0.5);
  }

  /** Interpolates between neighbours. NaN if there are none. */
  double percentile(double fraction) {
    double[] sorted = Arrays.stream(values).sorted().toArray();
    double at = fraction * (sorted.length - 1);
    return sorted.length == 0
        ? Double.NaN
        : sorted[(int) at] + at % 1 * (sorted[(int) Math.ceil(at)] - sorted[(int) at]);
  }

  /** The median, the range and the count. Many samples show their 99th percentile too. */
  @Override
  public String toString() {
    if (count() < 2) {
      return count() == 0 ? "skipped" : Row.figure(median());
    }
    return "%s [%s to %s, %s%d]"
        .formatted(
            Row.figure(median()),
            Row.figure(percentile(0)),
            Row.figure(percentile(1)),
            count() < 100 ? "n=" : "p99 " + Row.figure(percentile(0.99)) + ", n=",
            count());
  }
}
