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
import java.util.List;
import org.openjdk.jmh.runner.RunnerException;

/** What a pool costs beside the JVM's usual ones, and how that grows with threads and buffers. */
final class PoolSuite {
  private static final int[] LIVE_BUFFERS = {1_000, 1_000_000};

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
    bench.row("threads-acquire", () -> suite.acquiring(160));
    bench.row(
        "threads-allocate", () -> suite.threads("threads-allocate", new Allocator()::allocate));
    bench.row("buffers", suite::buffers);
  }

  private void acquire(String name, int threads) throws RunnerException {
    Row.of(name + " on 16 contexts", forked(Ours.class, "acquire", threads).times(1e-6), "M/s")
        .beside("HikariCP", forked(Hikari.class, "borrow", threads).times(1e-6))
        .beside("Commons Pool 2", forked(Commons.class, "borrow", threads).times(1e-6))
        .print();
  }

  private void acquireScope() throws RunnerException {
    Row.of(
            "acquire-scope, resident and evictable",
            forked(Ours.class, "acquireScope", 1).per(1e9),
            "ns")
        .beside("naming none", forked(Ours.class, "acquire", 1).per(1e9))
        .print();
  }

  private void current() throws RunnerException {
    Row.of("current", forked(Ours.class, "current", 1).per(1e9), "ns")
        .beside("ThreadLocal.get", forked(Local.class, "get", 1).per(1e9))
        .print();
  }

  private Samples forked(Class<?> type, String method, int threads) throws RunnerException {
    return new Jmh(bench, type, method).forked().threads(threads).perSecond();
  }

  private void acquiring(int contexts) throws Exception {
    try (ContextPool pool = Shared.GPU.limitedPool(contexts, contexts)) {
      threads("threads-acquire on " + contexts + " contexts", () -> pool.acquire(0).close());
    }
  }

  private void threads(String name, Timing.Work operation) throws Exception {
    for (int few : new int[] {1, 16}) {
      Samples before = coreNanos(operation, few);
      Row.of(name + ", " + few * 10 + " threads", coreNanos(operation, few * 10), "core-ns")
          .beside("with " + few, before)
          .print();
    }
  }

  /** The time of one operation, less what a thread spends waiting for a core. */
  private Samples coreNanos(Timing.Work operation, int threads) throws Exception {
    return Crowd.perSecond(bench, threads, operation).per(1e9 * Math.min(threads, Machine.CORES));
  }

  private void buffers() throws RunnerException {
    Samples[] acquire = new Samples[LIVE_BUFFERS.length];
    Samples[] allocate = new Samples[LIVE_BUFFERS.length];
    List<DeviceBuffer> live = new ArrayList<>();
    try {
      for (int step = 0; step < LIVE_BUFFERS.length; step++) {
        while (live.size() < LIVE_BUFFERS[step]) {
          live.add(Shared.GPU.device(0).allocateUninitialized(DType.U8, 256));
        }
        acquire[step] = new Jmh(bench, Ours.class, "acquire").perSecond().per(1e9);
        allocate[step] = new Jmh(bench, Allocator.class, "allocate").perSecond().per(1e9);
      }
    } finally {
      live.forEach(DeviceBuffer::close);
    }
    int last = LIVE_BUFFERS.length - 1;
    Row.of("buffers: acquire beside 1,000,000", acquire[last], "ns")
        .beside("beside 1,000", acquire[0])
        .print();
    Row.of("buffers: allocate beside 1,000,000", allocate[last], "ns")
        .beside("beside 1,000", allocate[0])
        .print();
  }
}
