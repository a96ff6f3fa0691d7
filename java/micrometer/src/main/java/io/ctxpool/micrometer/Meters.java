package io.ctxpool.micrometer;

import io.micrometer.core.instrument.FunctionCounter;
import io.micrometer.core.instrument.FunctionTimer;
import io.micrometer.core.instrument.Gauge;
import io.micrometer.core.instrument.Meter;
import io.micrometer.core.instrument.MeterRegistry;
import io.micrometer.core.instrument.Tags;
import java.time.Duration;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.TimeUnit;
import java.util.function.LongSupplier;
import java.util.function.Supplier;
import org.jspecify.annotations.Nullable;

/**
 * The meters that one binder has registered. Micrometer holds a meter's subject weakly, so the
 * functions here hold their own: a binder need not be kept.
 */
final class Meters {
  private static final String PREFIX = "ctxpool.";

  private final Queue<Runnable> removals = new ConcurrentLinkedQueue<>();

  Group in(MeterRegistry registry, Tags tags) {
    return new Group(registry, tags);
  }

  void removeAll() {
    for (Runnable removal = removals.poll(); removal != null; removal = removals.poll()) {
      removal.run();
    }
  }

  /** Registers meters that share their tags. */
  final class Group {
    private final MeterRegistry registry;
    private final Tags tags;

    private Group(MeterRegistry registry, Tags tags) {
      this.registry = registry;
      this.tags = tags;
    }

    Group gauge(String name, @Nullable String unit, String description, Supplier<Number> figure) {
      return added(
          Gauge.builder(PREFIX + name, () -> unlessClosed(figure))
              .baseUnit(unit)
              .description(description)
              .tags(tags)
              .register(registry));
    }

    Group counter(String name, @Nullable String unit, String description, LongSupplier figure) {
      Total total = new Total(figure);
      return added(
          FunctionCounter.builder(PREFIX + name, total, unused -> (double) total.get())
              .baseUnit(unit)
              .description(description)
              .tags(tags)
              .register(registry));
    }

    Group timer(String name, String description, LongSupplier events, Supplier<Duration> time) {
      Total count = new Total(events);
      Total nanos = new Total(() -> time.get().toNanos());
      return added(
          FunctionTimer.builder(
                  PREFIX + name,
                  count,
                  unused -> count.get(),
                  unused -> (double) nanos.get(),
                  TimeUnit.NANOSECONDS)
              .description(description)
              .tags(tags)
              .register(registry));
    }

    private Group added(Meter meter) {
      removals.add(() -> registry.remove(meter));
      return this;
    }
  }

  private static Number unlessClosed(Supplier<Number> figure) {
    try {
      return figure.get();
    } catch (IllegalStateException closed) {
      return Double.NaN;
    }
  }

  /** Keeps its last reading once the runtime has closed, as a registry's final flush may follow. */
  private static final class Total {
    private final LongSupplier figure;
    private long last;

    Total(LongSupplier figure) {
      this.figure = figure;
    }

    synchronized long get() {
      try {
        last = figure.getAsLong();
        return last;
      } catch (IllegalStateException closed) {
        return last;
      }
    }
  }
}
