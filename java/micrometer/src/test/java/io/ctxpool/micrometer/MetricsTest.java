package io.ctxpool.micrometer;

import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.AcquireOptions;
import io.ctxpool.Backend;
import io.ctxpool.CheckpointException;
import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.ChildJvm;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Health;
import io.ctxpool.Lease;
import io.ctxpool.NeedsGpu;
import io.ctxpool.PeriodicCheckpoints;
import io.ctxpool.PoolOptions;
import io.ctxpool.PoolTimeoutException;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import io.ctxpool.SuspendLevel;
import io.ctxpool.micrometer.example.PrintMeters;
import io.micrometer.core.instrument.FunctionTimer;
import io.micrometer.core.instrument.Tags;
import io.micrometer.core.instrument.simple.SimpleMeterRegistry;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class MetricsTest {
  private static final long LIMIT = 64 << 20;

  private final SimpleMeterRegistry registry = new SimpleMeterRegistry();
  private final GpuRuntime gpu =
      GpuRuntime.builder().backend(Backend.HOST).hostDevices(2).memoryLimit(LIMIT).open();
  private final ContextPool pool =
      gpu.pool(PoolOptions.builder().limited(1, 1).name("serving").build());

  @TempDir Path dir;

  @BeforeEach
  void bind() {
    new GpuRuntimeMetrics(gpu).bindTo(registry);
    new ContextPoolMetrics(pool).bindTo(registry);
  }

  @AfterEach
  void close() {
    gpu.close();
  }

  @Test
  void poolMetersFollowLeasesWaitersAndTimeouts() throws Exception {
    pool.acquire(1).close();
    CompletableFuture<Lease> waiter;
    try (Lease held = pool.acquire(0)) {
      AcquireOptions brief =
          AcquireOptions.builder().device(0).freshOwner().timeout(Duration.ofMillis(1)).build();
      for (int i = 0; i < 4; i++) {
        assertThrows(PoolTimeoutException.class, () -> pool.acquire(brief));
      }
      assertEquals(0, read("pool.waiting"));
      waiter = pool.acquireAsync(AcquireOptions.builder().device(0).build());
      assertEquals(1, read("pool.waiting", "pool", "serving"));
      assertEquals(2, read("pool.size"));
      assertEquals(1, read("pool.active"));
      assertEquals(1, read("pool.idle"));
    }
    waiter.get().close();
    assertEquals(0, read("pool.active"));
    assertEquals(2, read("pool.idle"));
    assertEquals(3, read("pool.acquired"));
    assertEquals(4, read("pool.timeouts"));

    assertEquals(0, read("pool.reclaimed"));
    Thread bound = new Thread(() -> pool.current(0));
    bound.start();
    bound.join();
    assertEquals(1, read("pool.reclaimed"));
  }

  @Test
  void memoryMetersAreByDeviceAndOutliveTheirBinder() throws Exception {
    gpu.allocate("w", 1, DType.U8, 4096);
    try (DeviceBuffer scratch = gpu.device(1).allocate(DType.U8, 1024)) {
      System.gc();
      assertEquals(5120, read("memory.used", "device", "1"));
      assertEquals(4096, read("memory.named", "device", "1"));
      assertEquals(2, read("memory.buffers", "device", "1"));
      assertEquals(LIMIT, (long) read("memory.limit", "device", "1"));
      long mapped = gpu.device(1).memoryStats().mappedBytes();
      assertEquals(mapped, (long) read("memory.mapped", "device", "1"));
      assertEquals(0, read("memory.used", "device", "0"));
    }
    assertEquals(0, read("memory.leaked"));
    gpu.device(0).allocate(DType.U8, 1);
    while (read("memory.leaked") == 0) {
      System.gc();
      Thread.sleep(10);
    }
  }

  @Test
  void scopeMetersFollowEvictionsAndWakes() {
    Scope model = gpu.scope("model", ScopeOptions.builder().evictable(true).build());
    model.allocate("w", 0, DType.U8, 4096);
    assertEquals(LIMIT - 4096, (long) read("memory.room", "device", "0"));
    model.evict();
    assertEquals(0, read("scopes.open", "residency", "device"));
    assertEquals(4096, read("scopes.size", "residency", "host"));
    assertEquals(4096, read("scopes.copied"));

    for (int i = 0; i < 3; i++) {
      pool.acquire(model).close();
    }
    model.evict();
    assertEquals(2, read("scopes.hits"));
    assertEquals(1, read("scopes.wakes"));
    assertEquals(2, read("scopes.evictions"));
    FunctionTimer waits = registry.get("ctxpool.scopes.wait").functionTimer();
    assertEquals(1, waits.count());
    assertTrue(waits.totalTime(NANOSECONDS) > 0);
  }

  @Test
  void checkpointMetersAddUpEveryScopesCommits() {
    assertEquals(Double.NaN, read("checkpoint.age"));
    gpu.scope("a").allocate("w", 0, DType.U8, 4096);
    CheckpointResult first = gpu.checkpoint(dir.resolve("all"));
    CheckpointResult linked = gpu.checkpoint(dir.resolve("all"));
    CheckpointResult last = gpu.scope("a").checkpointAsync(dir.resolve("a")).join();

    assertEquals(8192, read("checkpoint.written"));
    assertTimer("duration", first.elapsed().plus(linked.elapsed()).plus(last.elapsed()));
    assertTimer("stall", first.stall().plus(linked.stall()).plus(last.stall()));
    assertEquals(0, read("checkpoint.age"), 60);
    assertEquals(0, read("checkpoint.failures"));
  }

  @Test
  void checkpointsThatNobodyWaitsForAreCounted() throws Exception {
    gpu.allocate("w", 0, DType.U8, 4096);
    try (PeriodicCheckpoints periodic = gpu.checkpointEvery(dir, Duration.ofMillis(1))) {
      while (read("checkpoint.written") < 4096) {
        Thread.sleep(1);
      }
    }
  }

  @Test
  void failuresAreCountedBeforeAndAfterTheSnapshot() throws Exception {
    gpu.allocate("w", 0, DType.U8, 4096);
    Path file = Files.createFile(dir.resolve("file"));
    assertThrows(CheckpointException.class, () -> gpu.checkpoint(file));
    assertThrows(CheckpointException.class, () -> gpu.checkpointAsync(file));

    Path root = dir.resolve("moved-midway");
    CheckpointOptions moving =
        CheckpointOptions.builder()
            .progress(progress -> root.toFile().renameTo(dir.resolve("elsewhere").toFile()))
            .build();
    assertThrows(CompletionException.class, gpu.checkpointAsync(root, moving)::join);

    assertEquals(3, read("checkpoint.failures"));
    assertEquals(0, registry.get("ctxpool.checkpoint.duration").functionTimer().count());
  }

  @Test
  void readingOpensNoDeviceAndEndsNoSuspension() {
    gpu.allocate("w", 0, DType.U8, 4096);
    assertTrue(registry.getMetersAsString().contains("ctxpool.memory.limit"));
    assertEquals(Health.DeviceState.UNOPENED, gpu.health().devices().get(1).state());

    gpu.suspend(SuspendLevel.FULL);
    assertTrue(registry.getMetersAsString().contains("ctxpool.pool.idle"));
    assertEquals(4096, read("memory.used", "device", "0"));
    assertEquals(Optional.of(SuspendLevel.FULL), gpu.suspendLevel());
  }

  @Test
  @NeedsGpu
  void readingDoesNotWaitForAGpuThatHasBeenGivenUp() throws Exception {
    ChildJvm.of(Sleeper.class).run();
  }

  /** Any call to CUDA would block while the driver holds the process's checkpoint. */
  static final class Sleeper {
    public static void main(String[] args) {
      SimpleMeterRegistry registry = new SimpleMeterRegistry();
      try (GpuRuntime gpu = GpuRuntime.builder().devices(0).open();
          ContextPool pool = gpu.limitedPool(1, 1)) {
        new GpuRuntimeMetrics(gpu).bindTo(registry);
        new ContextPoolMetrics(pool).bindTo(registry);
        gpu.allocate("w", 0, DType.U8, 4096);
        pool.acquire(0).close();

        gpu.suspend(SuspendLevel.FULL);
        assertTrue(registry.getMetersAsString().contains("ctxpool.memory.limit"));
        assertEquals(4096, registry.get("ctxpool.memory.used").gauge().value());
        assertEquals(0, registry.get("ctxpool.memory.mapped").gauge().value());
        assertEquals(Optional.of(SuspendLevel.FULL), gpu.suspendLevel());

        gpu.resume();
        assertTrue(registry.get("ctxpool.memory.mapped").gauge().value() >= 4096);
      }
    }

    private Sleeper() {}
  }

  @Test
  void aClosedRuntimeCanStillBeRead() {
    gpu.allocate("w", 0, DType.U8, 4096);
    pool.acquire(0).close();
    gpu.checkpoint(dir);
    assertEquals(4096, read("checkpoint.written"));
    gpu.close();

    assertTrue(registry.getMetersAsString().contains("ctxpool.checkpoint.stall"));
    assertEquals(4096, read("checkpoint.written"));
    assertEquals(1, read("pool.acquired"));
    assertEquals(Double.NaN, read("memory.used", "device", "0"));
  }

  @Test
  void closingABinderRemovesItsOwnMeters() {
    int before = registry.getMeters().size();
    Tags tags = Tags.of("tenant", "b");
    try (GpuRuntimeMetrics runtime = new GpuRuntimeMetrics(gpu, tags);
        ContextPoolMetrics pooled = new ContextPoolMetrics(pool, tags)) {
      List.of(runtime, pooled).forEach(binder -> binder.bindTo(registry));
      assertEquals(2 * before, registry.getMeters().size());
    }
    assertEquals(before, registry.getMeters().size());
    assertTrue(registry.getMeters().stream().allMatch(it -> it.getId().getTag("tenant") == null));
  }

  @Test
  void theExamplePrintsTheMeters() throws Exception {
    String output = ChildJvm.of(PrintMeters.class).args(dir).run();
    assertTrue(output.contains("ctxpool.checkpoint.written(COUNTER)[]; count=12.0"), output);
  }

  private double read(String name, String... tags) {
    return registry
        .get("ctxpool." + name)
        .tags(tags)
        .meter()
        .measure()
        .iterator()
        .next()
        .getValue();
  }

  private void assertTimer(String name, Duration total) {
    FunctionTimer timer = registry.get("ctxpool.checkpoint." + name).functionTimer();
    assertEquals(3, timer.count());
    assertEquals((double) total.toNanos(), timer.totalTime(NANOSECONDS), 1);
  }
}
