package io.ctxpool.micrometer;

import io.ctxpool.ContextPool;
import io.micrometer.core.instrument.MeterRegistry;
import io.micrometer.core.instrument.Tag;
import io.micrometer.core.instrument.Tags;
import io.micrometer.core.instrument.binder.MeterBinder;

/** A pool's figures, as the meters {@code ctxpool.pool.*} with its name in the tag {@code pool}. */
public final class ContextPoolMetrics implements MeterBinder, AutoCloseable {
  private final ContextPool pool;
  private final Tags tags;
  private final Meters meters = new Meters();

  /** With no further tags. */
  public ContextPoolMetrics(ContextPool pool) {
    this(pool, Tags.empty());
  }

  /** With further tags, for example to tell apart pools of the same name. */
  public ContextPoolMetrics(ContextPool pool, Iterable<Tag> tags) {
    this.pool = pool;
    this.tags = Tags.of(tags).and("pool", pool.name());
  }

  @Override
  public void bindTo(MeterRegistry registry) {
    meters
        .in(registry, tags)
        .gauge("pool.size", null, "Contexts in the pool", () -> pool.stats().total())
        .gauge("pool.active", null, "Contexts leased or bound", () -> pool.stats().active())
        .gauge("pool.idle", null, "Contexts that nobody holds", () -> pool.stats().idle())
        .gauge("pool.waiting", null, "Acquires that are waiting", () -> pool.stats().waiting())
        .counter("pool.acquired", null, "Leases and bindings", () -> pool.stats().acquired())
        .counter("pool.timeouts", null, "Acquires that timed out", () -> pool.stats().timeouts())
        .counter(
            "pool.reclaimed",
            null,
            "Leaked leases and dead threads' bindings that were taken back",
            () -> pool.stats().reclaimed());
  }

  /** Removes the meters from every registry that this was bound to. The pool stays open. */
  @Override
  public void close() {
    meters.removeAll();
  }
}
