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

/** Pools of 16 with far more threads than that. */
final class CrowdSuite {
  private static final int THREADS = 160;
  private static final int REQUESTS = 1000;

  private interface Lender {
    AutoCloseable take() throws Exception;
  }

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
        ContextPool lax = Shared.GPU.pool(options.overtaking(Duration.ofMillis(1)).build());
        ContextPool laxer = Shared.GPU.pool(options.overtaking(Duration.ofMillis(5)).build())) {
      for (int micros : new int[] {0, 10, 200}) {
        bench.row("strict", () -> suite.strict(strict, micros));
        bench.row(
            "overtaking",
            () -> {
              Crowd theirs = suite.crowd(hikari::take, micros);
              report(
                  "overtaking for 1 ms",
                  micros,
                  suite.crowd(lax::acquire, micros),
                  "HikariCP",
                  theirs);
              report(
                  "overtaking for 5 ms",
                  micros,
                  suite.crowd(laxer::acquire, micros),
                  "HikariCP",
                  theirs);
            });
      }
      bench.row(
          "virtual",
          () ->
              Row.of("virtual thread for each request", suite.virtual(lax::acquire), "k/s")
                  .beside("HikariCP", suite.virtual(hikari::take))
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
    report("strict", micros, crowd(pool::acquire, micros), "a fair Semaphore", crowd(fair, micros));
  }

  private static void report(String order, int micros, Crowd ours, String peer, Crowd theirs) {
    Row.of(order + ", holds of " + micros + " us", ours.perSecond().times(1e-3), "k/s")
        .beside(peer, theirs.perSecond().times(1e-3))
        .print();
    Row.of("  p99 wait", ours.millis(99), "ms").beside(peer, theirs.millis(99)).print();
    Row.of("  worst wait", ours.millis(100), "ms").besideTail(1, peer, theirs.millis(100)).print();
  }

  @SuppressWarnings("try") // Holding it is the point.
  private Crowd crowd(Lender lender, int micros) throws Exception {
    Crowd.Timed request =
        () -> {
          long asked = System.nanoTime();
          try (AutoCloseable held = lender.take()) {
            long granted = System.nanoTime();
            while (micros > 0 && System.nanoTime() - granted < micros * 1000L) {
              Thread.onSpinWait();
            }
            return granted - asked;
          }
        };
    return Crowd.run(bench, THREADS, request);
  }

  /** Thousands of requests a second. The benchmarks are compiled for Java 17, hence reflection. */
  private Samples virtual(Lender lender) throws Exception {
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
    return Crowd.perSecond(bench, 4, burst).times(REQUESTS / 1e3);
  }
}
