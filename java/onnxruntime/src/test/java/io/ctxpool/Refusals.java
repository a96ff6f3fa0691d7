package io.ctxpool;

/** Has all runs refused from their nth allocation on, until closed. */
public final class Refusals implements AutoCloseable {
  public Refusals(int nth) {
    Faults.refuseFrom(nth);
  }

  @Override
  public void close() {
    Faults.refuseFrom(0);
  }
}
