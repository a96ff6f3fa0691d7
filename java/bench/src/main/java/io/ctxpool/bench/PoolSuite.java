package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.bench.PoolBenchmarks.Allocator;
import io.ctxpool.bench.PoolBenchmarks.Commons;
import io.ctxpool.bench.PoolBenchmarks.Hikari;
import io.ctxpool.bench.PoolBenchmarks.Local;
import io.ctxpool.bench.PoolBenchmarks.Ours;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.openjdk.jmh.runner.RunnerException;

/** What a pool costs beside the JVM's usual ones, and how that grows with threads and buffers. */
final class PoolSuite {
  private static final int[] LIVE_BUFFERS = {1_000, 10_000, 100_000, 1_000_000};

  private final Bench bench;

  private PoolSuite(Bench bench) {
    this.bench = bench;
  }

  static void run(Bench bench) {
    PoolSuite suite = new PoolSuite(bench);
    bench.row("acquire-single", () -> suite.acquire("acquire-single", 1));
    bench.row("acquire-16", () -> suite.acquire("acquire-16", 16));
    bench.row("acquire-scope", suite::acquireScope);
    bench.row("current", suite::current);
    bench.row("threads-acquire", () -> suite.acquiring(16));
    bench.row("threads-acquire", () -> suite.acquiring(160));
    bench.row(
        "threads-allocate", () -> suite.threads("threads-allocate", new Allocator()::allocate));
    bench.row("buffers", suite::buffers);
  }

  private void acquire(String name, int threads) throws RunnerException {
    Row.of(name + " on 16 contexts", forked(Ours.class, "acquire", threads) / 1e6, "M/s")
        .beside("HikariCP", forked(Hikari.class, "borrow", threads) / 1e6)
        .atLeast(1.1)
        .beside("Commons Pool 2", forked(Commons.class, "borrow", threads) / 1e6)
        .print();
  }

  private void acquireScope() throws RunnerException {
    Row.of(
            "acquire-scope, resident and evictable",
            1e9 / forked(Ours.class, "acquireScope", 1),
            "ns")
        .beside("naming none", 1e9 / forked(Ours.class, "acquire", 1))
        .atMost(1.5)
        .print();
  }

  private void current() throws RunnerException {
    Row.of("current", 1e9 / forked(Ours.class, "current", 1), "ns")
        .beside("ThreadLocal.get", 1e9 / forked(Local.class, "get", 1))
        .atMost(3)
        .print();
  }

  private double forked(Class<?> type, String method, int threads) throws RunnerException {
    return new Jmh(bench, type, method).forked().threads(threads).perSecond();
  }

  private void acquiring(int contexts) throws Exception {
    try (ContextPool pool = Shared.GPU.limitedPool(contexts, contexts)) {
      threads("threads-acquire on " + contexts + " contexts", () -> pool.acquire(0).close());
    }
  }

  private void threads(String name, Timing.Work operation) throws Exception {
    for (int few : new int[] {1, 16}) {
      double before = coreNanos(operation, few);
      Row.of(name + ", " + few * 10 + " threads", coreNanos(operation, few * 10), "core-ns")
          .beside("with " + few, before)
          .atMost(2)
          .print();
    }
  }

  /** The time of one operation, less what a thread spends waiting for a core. */
  private double coreNanos(Timing.Work operation, int threads) throws Exception {
    return 1e9 * Math.min(threads, Machine.CORES) / Crowd.perSecond(bench, threads, operation);
  }

  private void buffers() throws RunnerException {
    double[] acquire = new double[LIVE_BUFFERS.length];
    double[] allocate = new double[LIVE_BUFFERS.length];
    List<DeviceBuffer> live = new ArrayList<>();
    try {
      for (int step = 0; step < LIVE_BUFFERS.length; step++) {
        while (live.size() < LIVE_BUFFERS[step]) {
          live.add(Shared.GPU.device(0).allocateUninitialized(DType.U8, 256));
        }
        acquire[step] = 1e9 / new Jmh(bench, Ours.class, "acquire").perSecond();
        allocate[step] = 1e9 / new Jmh(bench, Allocator.class, "allocate").perSecond();
      }
    } finally {
      live.forEach(DeviceBuffer::close);
    }
    printWorstStep("buffers acquire", acquire);
    printWorstStep("buffers allocate", allocate);
  }

  private static void printWorstStep(String name, double[] nanos) {
    int worst = 1;
    for (int step = 2; step < nanos.length; step++) {
      if (nanos[step] / nanos[step - 1] > nanos[worst] / nanos[worst - 1]) {
        worst = step;
      }
    }
    Row.of(name + ", worst tenfold step", nanos[worst], "ns")
        .beside("before it", nanos[worst - 1])
        .atMost(2)
        .note("1,000 to 1,000,000 live: " + Arrays.stream(nanos).mapToObj(Row::figure).toList())
        .print();
  }
}
