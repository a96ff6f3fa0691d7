package io.ctxpool.bench;

import java.math.BigDecimal;
import java.math.MathContext;

/**
 * One line of results. The ratio is always ours over the peer's, in the row's unit, so a rate's
 * target is {@link #atLeast} and a time's is {@link #atMost}. A peer's NaN means it was skipped.
 *
 * <pre>{@code
 * Row.of("upload", 45.1, "GB/s").beside("pinned copy", 46.0).atLeast(0.95).print();
 * }</pre>
 */
final class Row {
  private final double ours;
  private final StringBuilder line = new StringBuilder();
  private double judged;
  private String times = "";

  private Row(String name, double ours, String unit) {
    this.ours = ours;
    this.judged = ours;
    line.append(name).append(": ").append(figure(ours)).append(' ').append(unit);
  }

  static Row of(String name, double ours, String unit) {
    return new Row(name, ours, unit);
  }

  /** Three significant digits. */
  static String figure(double value) {
    return Double.isFinite(value)
        ? BigDecimal.valueOf(value).round(new MathContext(3)).stripTrailingZeros().toPlainString()
        : "n/a";
  }

  /** Adds a peer's figure, in the same unit. A target that follows is for the ratio to it. */
  Row beside(String peer, double theirs) {
    judged = Double.isFinite(theirs) ? ours / theirs : Double.NaN;
    times = "x";
    line.append(" | ").append(peer).append(' ');
    line.append(Double.isNaN(theirs) ? "skipped" : figure(theirs) + " = " + figure(judged) + "x");
    return this;
  }

  Row atLeast(double target) {
    return target(">=", target, judged >= target);
  }

  Row atMost(double target) {
    return target("<=", target, judged <= target);
  }

  /** Notes the least and the most of the samples, which {@code scale} puts in the row's unit. */
  Row spread(double scale, double... samples) {
    return note(
        figure(scale * Timing.percentile(0, samples))
            + " to "
            + figure(scale * Timing.percentile(1, samples)));
  }

  Row note(String note) {
    line.append(" (").append(note).append(')');
    return this;
  }

  void print() {
    System.out.println(line);
  }

  private Row target(String relation, double target, boolean met) {
    line.append(", want ").append(relation).append(figure(target)).append(times);
    line.append(Double.isNaN(judged) ? "" : met ? " met" : " MISSED");
    return this;
  }
}
