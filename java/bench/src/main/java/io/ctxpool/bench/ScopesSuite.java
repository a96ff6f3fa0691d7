package io.ctxpool.bench;

import io.ctxpool.AcquireOptions;
import io.ctxpool.Checkpointable;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.PeriodicCheckpoints;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;

/** What one scope pays for the others: for their work, and for their number. */
final class ScopesSuite {
  private final Bench bench;

  private ScopesSuite(Bench bench) {
    this.bench = bench;
  }

  static void run(Bench bench) {
    ScopesSuite suite = new ScopesSuite(bench);
    bench.row("busy", suite::besideQueuedWork);
    bench.row("many", suite::besideManyScopes);
    bench.row("together", suite::together);
  }

  private void besideQueuedWork() throws Exception {
    Path folder = Folders.inMemory(bench.options, 64 << 20);
    int n = Bench.ON_GPU ? 8192 : 768;
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(2, 2)) {
      Scope small = gpu.scope("small");
      Scope busy = gpu.scope("busy");
      DeviceBuffer state = small.allocate("w", 0, DType.I32, 1 << 18);
      DeviceBuffer x = busy.allocate("x", 0, DType.F32, n, n);
      DeviceBuffer y = busy.allocate("y", 0, DType.F32, n, n);
      int[] values = new int[1 << 18];
      Timing.Measurement checkpoint =
          () -> {
            values[0]++;
            try (Lease ctx = pool.acquire(small)) {
              ctx.upload(state, values);
              ctx.synchronize();
            }
            return Timing.seconds(() -> small.checkpoint(folder));
          };
      double alone = Timing.median(Arrays.copyOfRange(Timing.repeat(100, checkpoint), 50, 100));
      try (Lease ctx = pool.acquire(AcquireOptions.builder().freshOwner().scope(busy).build())) {
        Timing.Work product =
            () -> {
              ctx.blas().gemm(x, x, y);
              ctx.synchronize();
            };
        double one = Timing.warmMedian(Timing.repeat(4, () -> Timing.seconds(product)));
        for (int i = 0; i < 1 / one; i++) {
          ctx.blas().gemm(x, x, y);
        }
        double[] beside = Timing.repeat(20, checkpoint);
        Row.of(
                "busy: a checkpoint of 1 MiB beside a second of queued work",
                Timing.median(beside) * 1e3,
                "ms")
            .note(
                "slowest %s; %s s of the work was left"
                    .formatted(
                        Row.figure(Timing.percentile(1, beside) * 1e3),
                        Row.figure(Timing.seconds(ctx::synchronize))))
            .beside("alone", alone * 1e3)
            .atMost(2)
            .print();
      }
    }
  }

  private void besideManyScopes() throws Exception {
    var unused = operations(100); // Warms the compiler.
    Map<String, Double> few = operations(100);
    operations(10_000)
        .forEach(
            (name, many) ->
                Row.of("many: " + name + " beside 10,000 scopes", many * 1e6, "us")
                    .beside("beside 100", few.getOrDefault(name, Double.NaN) * 1e6)
                    .atMost(2)
                    .print());
  }

  /**
   * The median seconds of each step of a scope's life. Every other scope has a buffer, state and a
   * checkpoint to come.
   */
  private Map<String, Double> operations(int others) throws Exception {
    Path folder = Folders.inMemory(bench.options, 256 << 20);
    Map<String, DoubleStream.Builder> times = new LinkedHashMap<>();
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(1, 1)) {
      for (Scope other : tenants(gpu, others)) {
        var unused = other.checkpointEvery(folder.resolve(other.name()), Duration.ofDays(1));
      }
      for (int i = 0; i < 300; i++) {
        String name = "tenant" + i * others / 300 + "b" + i;
        Path directory = folder.resolve(name);
        Map<String, Timing.Work> steps = new LinkedHashMap<>();
        steps.put("open", () -> gpu.scope(name, Model.EVICTABLE).register("state", new Step()));
        steps.put("allocate", () -> gpu.scope(name).allocate("w", 0, DType.F32, 16));
        steps.put("acquire", () -> pool.acquire(gpu.scope(name)).close());
        steps.put("checkpoint", () -> gpu.scope(name).checkpoint(directory));
        steps.put("evict", () -> gpu.scope(name).evict());
        steps.put("restore", () -> gpu.scope(name).restore(directory));
        steps.put("close", () -> gpu.scope(name).close());
        for (Map.Entry<String, Timing.Work> step : steps.entrySet()) {
          times
              .computeIfAbsent(step.getKey(), key -> DoubleStream.builder())
              .add(Timing.seconds(step.getValue()));
        }
      }
    }
    Map<String, Double> medians = new LinkedHashMap<>();
    times.forEach((name, each) -> medians.put(name, Timing.median(each.build().toArray())));
    return medians;
  }

  private void together() throws Exception {
    Path folder = Folders.inMemory(bench.options, 256 << 20);
    try (GpuRuntime gpu = GpuRuntime.open()) {
      List<Scope> scopes = tenants(gpu, 1000);
      Timing.Work inTurn =
          () -> scopes.forEach(scope -> scope.checkpoint(folder.resolve(scope.name())));
      double oneByOne = Timing.warmMedian(Timing.repeat(3, () -> Timing.seconds(inTurn)));
      long committed = gpu.checkpointStats().committed();
      long due = System.nanoTime() + 3_000_000_000L;
      List<PeriodicCheckpoints> timers = new ArrayList<>();
      for (Scope scope : scopes) {
        timers.add(
            scope.checkpointEvery(
                folder.resolve(scope.name()), Duration.ofNanos(due - System.nanoTime())));
      }
      while (gpu.checkpointStats().committed() < committed + scopes.size()) {
        Thread.sleep(1);
      }
      double atOnce = Timing.since(due);
      timers.forEach(PeriodicCheckpoints::close);
      Row.of("together: 1,000 periodic checkpoints due at once", atOnce * 1e3, "ms")
          .beside("one after another", oneByOne * 1e3)
          .atMost(1)
          .print();
    }
  }

  private static List<Scope> tenants(GpuRuntime gpu, int count) {
    List<Scope> scopes = IntStream.range(0, count).mapToObj(i -> gpu.scope("tenant" + i)).toList();
    for (Scope scope : scopes) {
      scope.allocate("w", 0, DType.F32, 16);
      scope.register("state", new Step());
    }
    return scopes;
  }

  private static final class Step implements Checkpointable {
    @Override
    public byte[] save() {
      return new byte[8];
    }

    @Override
    public void restore(byte[] state) {}
  }
}
