package io.ctxpool.bench;

import java.math.BigDecimal;
import java.math.MathContext;

/**
 * One line of results. A ratio is our median over the peer's, in the row's unit.
 *
 * <pre>{@code
 * Row.of("upload", ours, "GB/s").beside("pinned copy", theirs).print();
 * }</pre>
 */
final class Row {
  private final Samples ours;
  private final StringBuilder line = new StringBuilder();

  private Row(String name, Samples ours, String unit) {
    this.ours = ours;
    line.append(name).append(", ").append(unit).append(": ").append(ours);
  }

  static Row of(String name, Samples ours, String unit) {
    return new Row(name, ours, unit);
  }

  static Row of(String name, double ours, String unit) {
    return of(name, Samples.of(ours), unit);
  }

  /** Three significant digits. */
  static String figure(double value) {
    return Double.isFinite(value)
        ? BigDecimal.valueOf(value).round(new MathContext(3)).stripTrailingZeros().toPlainString()
        : "n/a";
  }

  /** Adds a peer's figures, in the same unit. */
  Row beside(String peer, Samples theirs) {
    line.append(" | ").append(peer).append(' ').append(theirs);
    if (theirs.count() > 0) {
      line.append(" = ").append(figure(ours.median() / theirs.median())).append('x');
    }
    return this;
  }

  /** The same, with the ratio of a percentile of each side. */
  Row besideTail(double fraction, String peer, Samples theirs) {
    return beside(peer, theirs)
        .note(
            figure(ours.percentile(fraction) / theirs.percentile(fraction))
                + "x at p"
                + figure(100 * fraction));
  }

  Row note(String note) {
    line.append(" (").append(note).append(')');
    return this;
  }

  void print() {
    System.out.println(line);
  }
}
