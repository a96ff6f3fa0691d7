package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.PoolOptions;
import io.ctxpool.bench.PoolBenchmarks.Hikari;
import java.time.Duration;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.LongAccumulator;

/** Pools of 16 with far more threads than that. */
final class CrowdSuite {
  private static final int THREADS = 160;
  private static final int REQUESTS = 1000;

  private interface Lender {
    AutoCloseable take() throws Exception;
  }

  private record Outcome(double thousandsASecond, double worstWaitMillis) {}

  private final Bench bench;

  private CrowdSuite(Bench bench) {
    this.bench = bench;
  }

  static void run(Bench bench) throws Exception {
    CrowdSuite suite = new CrowdSuite(bench);
    Hikari hikari = new Hikari();
    hikari.open();
    PoolOptions.Builder options =
        PoolOptions.builder().limited(PoolBenchmarks.SIZE, PoolBenchmarks.SIZE);
    try (ContextPool strict = Shared.GPU.pool(options.build());
        ContextPool lax = Shared.GPU.pool(options.overtaking(Duration.ofMillis(1)).build())) {
      for (int micros : new int[] {0, 10, 200}) {
        bench.row("strict", () -> suite.strict(strict, micros));
        bench.row("overtaking", () -> suite.overtaking(lax, hikari, micros));
      }
      bench.row(
          "virtual",
          () ->
              Row.of("virtual thread for each request", suite.virtual(lax::acquire), "k/s")
                  .beside("HikariCP", suite.virtual(hikari::take))
                  .atLeast(1)
                  .beside("in strict order", suite.virtual(strict::acquire))
                  .print());
    } finally {
      hikari.close();
    }
  }

  private void strict(ContextPool pool, int micros) throws Exception {
    Semaphore permits = new Semaphore(PoolBenchmarks.SIZE, /* fair= */ true);
    Lender fair =
        () -> {
          permits.acquire();
          return permits::release;
        };
    String name = "strict, holds of " + micros + " us";
    Outcome ours = crowd(pool::acquire, micros);
    Outcome theirs = crowd(fair, micros);
    Row.of(name, ours.thousandsASecond, "k/s")
        .beside("a fair Semaphore", theirs.thousandsASecond)
        .atLeast(1)
        .print();
    Row.of("  worst wait", ours.worstWaitMillis, "ms")
        .beside("a fair Semaphore", theirs.worstWaitMillis)
        .print();
  }

  private void overtaking(ContextPool pool, Hikari hikari, int micros) throws Exception {
    Outcome ours = crowd(pool::acquire, micros);
    Outcome theirs = crowd(hikari::take, micros);
    Row.of("overtaking, holds of " + micros + " us", ours.thousandsASecond, "k/s")
        .beside("HikariCP", theirs.thousandsASecond)
        .atLeast(1)
        .print();
    Row.of("  worst wait", ours.worstWaitMillis, "ms")
        .beside("HikariCP", theirs.worstWaitMillis)
        .atMost(0.25)
        .print();
  }

  @SuppressWarnings("try") // Holding it is the point.
  private Outcome crowd(Lender lender, int micros) throws Exception {
    LongAccumulator worst = new LongAccumulator(Math::max, 0);
    Timing.Work request =
        () -> {
          long asked = System.nanoTime();
          try (AutoCloseable held = lender.take()) {
            long granted = System.nanoTime();
            worst.accumulate(granted - asked);
            while (micros > 0 && System.nanoTime() - granted < micros * 1000L) {
              Thread.onSpinWait();
            }
          }
        };
    double rate = Crowd.perSecond(bench, THREADS, request, worst::reset);
    return new Outcome(rate / 1e3, (double) worst.get() / 1e6);
  }

  /** Thousands of requests a second. The benchmarks are compiled for Java 17, hence reflection. */
  private double virtual(Lender lender) throws Exception {
    if (Runtime.version().feature() < 21) {
      throw new Folders.Unsuitable("virtual threads need Java 21");
    }
    ExecutorService threads =
        (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
    Callable<Boolean> request =
        () -> {
          lender.take().close();
          return true;
        };
    Timing.Work burst =
        () -> {
          for (Future<Boolean> done : threads.invokeAll(Collections.nCopies(REQUESTS, request))) {
            done.get();
          }
        };
    return Crowd.perSecond(bench, 4, burst) * REQUESTS / 1e3;
  }
}
