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
      Samples alone = Samples.take(150, checkpoint).after(50);
      try (Lease ctx = pool.acquire(AcquireOptions.builder().freshOwner().scope(busy).build())) {
        Timing.Work product =
            () -> {
              ctx.blas().gemm(x, x, y);
              ctx.synchronize();
            };
        double one = Samples.seconds(4, product).warm().median();
        for (int i = 0; i < 1 / one; i++) {
          ctx.blas().gemm(x, x, y);
        }
        Samples beside = Samples.take(100, checkpoint);
        Row.of(
                "busy: a checkpoint of 1 MiB beside a second of queued work",
                beside.times(1e3),
                "ms")
            .note(Row.figure(Timing.seconds(ctx::synchronize)) + " s of the work was left")
            .beside("alone", alone.times(1e3))
            .print();
      }
    }
  }

  private void besideManyScopes() throws Exception {
    var unused = operations(100); // Warms the compiler.
    Map<String, Samples> few = operations(100);
    operations(10_000)
        .forEach(
            (name, many) ->
                Row.of("many: " + name + " beside 10,000 scopes", many.times(1e6), "us")
                    .beside("beside 100", few.getOrDefault(name, Samples.of()).times(1e6))
                    .print());
  }

  /**
   * The seconds of each step of a scope's life. Every other scope has a buffer, state and a
   * checkpoint to come.
   */
  private Map<String, Samples> operations(int others) throws Exception {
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
    Map<String, Samples> samples = new LinkedHashMap<>();
    times.forEach((name, each) -> samples.put(name, Samples.of(each.build().toArray())));
    return samples;
  }

  private void together() throws Exception {
    Path folder = Folders.inMemory(bench.options, 256 << 20);
    try (GpuRuntime gpu = GpuRuntime.open()) {
      List<Scope> scopes = tenants(gpu, 1000);
      Timing.Work inTurn =
          () -> scopes.forEach(scope -> scope.checkpoint(folder.resolve(scope.name())));
      Samples oneByOne = Samples.seconds(4, inTurn).warm();
      Samples atOnce = Samples.take(3, () -> dueAtOnce(gpu, scopes, folder));
      Row.of("together: 1,000 periodic checkpoints due at once", atOnce.times(1e3), "ms")
          .beside("one after another", oneByOne.times(1e3))
          .print();
    }
  }

  private static double dueAtOnce(GpuRuntime gpu, List<Scope> scopes, Path folder)
      throws InterruptedException {
    long committed = gpu.checkpointStats().committed();
    long due = System.nanoTime() + 2_000_000_000L;
    List<PeriodicCheckpoints> timers = new ArrayList<>();
    for (Scope scope : scopes) {
      timers.add(
          scope.checkpointEvery(
              folder.resolve(scope.name()), Duration.ofNanos(due - System.nanoTime())));
    }
    while (gpu.checkpointStats().committed() < committed + scopes.size()) {
      Thread.sleep(1);
    }
    double seconds = Timing.since(due);
    timers.forEach(PeriodicCheckpoints::close);
    return seconds;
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
