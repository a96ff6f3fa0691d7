package io.ctxpool.spark;

import static io.ctxpool.DType.I32;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.spark.Jobs.tasks;
import static io.ctxpool.spark.Jobs.together;
import static io.ctxpool.spark.Jobs.until;
import static java.util.stream.Collectors.toSet;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.AcquireOptions;
import io.ctxpool.Device;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.PoolTimeoutException;
import java.io.IOException;
import java.io.Serializable;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Future;
import java.util.function.Consumer;
import java.util.function.Function;
import org.apache.spark.SparkException;
import org.apache.spark.TaskContext;
import org.apache.spark.TaskKilledException;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.resource.ResourceProfile;
import org.apache.spark.resource.ResourceProfileBuilder;
import org.apache.spark.resource.TaskResourceRequests;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Order;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** What a task gets in an executor process, and that it all comes back. */
@Order(1)
class TaskTest {
  /** In an executor: keeps the garbage collector from doing the plugin's work. */
  private static final List<Object> reachable = new CopyOnWriteArrayList<>();

  @TempDir Path folder;
  private JavaSparkContext spark;

  @BeforeEach
  void connect() throws IOException {
    spark = Sparks.cluster();
  }

  private record Share(long pid, int runtime, List<Integer> gpus, int gpu, String scope)
      implements Serializable {}

  @Test
  void eachExecutorHasOneRuntimeAndEachTaskItsOwnScopeOnTheGpuThatSparkAssigned() {
    List<Share> shares = together(spark, Sparks.SLOTS, TaskTest::useShare).collect();

    assertEquals(2, distinct(shares, Share::pid).size());
    assertFalse(distinct(shares, Share::pid).contains(Jobs.pid()));
    assertEquals(2, distinct(shares, share -> share.pid + " " + share.runtime).size());
    assertEquals(Set.of(2), distinct(shares, share -> share.gpus.size()));
    assertEquals(Set.of(0, 1, 2, 3), distinct(shares, Share::gpu));
    assertEquals(4, distinct(shares, Share::scope).size());
  }

  private static Share useShare(int partition) {
    GpuTask task = GpuTask.current();
    assertSame(task, GpuTask.current());
    String assigned = TaskContext.get().resourcesJMap().get("gpu").addresses()[0];
    assertEquals(Map.of(), task.scope().buffers());
    DeviceBuffer mine = task.getOrAllocate("same name", I32, 1);
    try (Lease ctx = task.acquire();
        DeviceBuffer other =
            task.runtime().allocate("p" + partition, mine.device().index(), I32, 1)) {
      assertEquals(assigned, String.valueOf(ctx.device().ordinal()));
      assertEquals(assigned, String.valueOf(mine.device().ordinal()));
      ctx.zero(mine);
      assertFails(RuntimeException.class, () -> ctx.zero(other), task.scope().name());
    }
    return new Share(
        Jobs.pid(),
        System.identityHashCode(task.runtime()),
        task.runtime().devices().stream().map(Device::ordinal).toList(),
        task.device().ordinal(),
        task.scope().name());
  }

  private static <T> Set<T> distinct(List<Share> shares, Function<Share, T> field) {
    return shares.stream().map(field).collect(toSet());
  }

  @Test
  void aTaskWithSeveralGpusIsRefused() {
    ResourceProfile twoGpus =
        new ResourceProfileBuilder()
            .require(new TaskResourceRequests().cpus(2).resource("gpu", 2))
            .build();
    assertFails(
        SparkException.class,
        tasks(spark, 1, unused -> GpuTask.current().toString()).withResources(twoGpus)::collect,
        "Spark assigned 2");
  }

  @Test
  void theOwnerIsTheTaskAndNotItsThread() {
    tasks(
            spark,
            1,
            unused -> {
              GpuTask task = GpuTask.current();
              try (Lease ctx = task.acquire()) {
                Consumer<AcquireOptions.Builder> overruled =
                    options -> options.timeout(Duration.ZERO).freshOwner();
                try (Lease helpers =
                    CompletableFuture.supplyAsync(() -> task.acquire(overruled)).get()) {
                  assertEquals(ctx.streamHandle(), helpers.streamHandle());
                }
                AcquireOptions asThread =
                    AcquireOptions.builder()
                        .timeout(Duration.ZERO)
                        .device(task.device().index())
                        .build();
                assertFails(
                    PoolTimeoutException.class,
                    () -> task.executor.pool.acquire(asThread),
                    task.toString());
              }
              return true;
            })
        .collect();
  }

  @Test
  void whatATaskLeavesOpenIsClosedOnSuccess() {
    String marks = folder.toString();
    tasks(spark, 1, unused -> leaveOpen(marks)).collect();
    assertAllClosed(1);
  }

  @Test
  void whatATaskLeavesOpenIsClosedOnFailureEvenIfOneCloseFails() {
    String marks = folder.toString();
    assertFails(
        SparkException.class,
        tasks(
                spark,
                1,
                unused -> {
                  leaveOpen(marks);
                  GpuTask.current()
                      .closeAtEnd(
                          () -> {
                            throw new IOException("will not close");
                          });
                  throw new ArithmeticException("the task's own mistake");
                })
            ::collect,
        "the task's own mistake");
    assertAllClosed(4);
  }

  @ParameterizedTest(name = "interrupt: {0}")
  @ValueSource(booleans = {false, true})
  void whatATaskLeavesOpenIsClosedOnCancellation(boolean interrupt) throws Exception {
    String marks = folder.toString();
    spark.setJobGroup("doomed", "", interrupt);
    Future<?> job =
        tasks(
                spark,
                1,
                unused -> {
                  leaveOpen(marks);
                  Files.createFile(Path.of(marks, "running"));
                  while (true) {
                    GpuTask.current().acquire().close();
                    Thread.sleep(interrupt ? Long.MAX_VALUE : 1);
                  }
                })
            .collectAsync();
    spark.clearJobGroup();
    until(() -> Files.exists(folder.resolve("running")) || job.isDone());
    spark.cancelJobGroup("doomed");
    assertFails(Exception.class, job::get);
    assertAllClosed(1);
  }

  private static boolean leaveOpen(String marks) {
    GpuTask task = GpuTask.current();
    Path mark = Path.of(marks, "closed " + TaskContext.get().attemptNumber());
    task.closeAtEnd(() -> Files.createFile(mark));
    reachable.add(task.getOrAllocate("named", I32, 1000));
    reachable.add(task.scope().scope("inner").allocate("named", task.device().index(), I32, 1000));
    reachable.add(task.allocate(I32, 1000));
    for (int step = 0; step < 200; step++) {
      task.allocate(I32, 1).close();
    }
    reachable.add(task.acquire());
    reachable.add(CompletableFuture.supplyAsync(task::acquire).join());
    return reachable.add(task);
  }

  private void assertAllClosed(int attempts) {
    for (Map<String, Long> metrics : Jobs.metricsByExecutor(spark).values()) {
      for (String name :
          List.of("pool.active", "device.0.usedBytes", "device.1.usedBytes", "tasks.open")) {
        assertEquals(0, metrics.get(name), name);
      }
    }
    for (int attempt = 0; attempt < attempts; attempt++) {
      assertTrue(Files.exists(folder.resolve("closed " + attempt)));
    }
  }

  @Test
  void cancellationEndsAWaitForAContext() throws Exception {
    String marks = folder.toString();
    Future<?> job =
        tasks(
                spark,
                1,
                unused -> {
                  GpuTask task = GpuTask.current();
                  task.closeAtEnd(task.executor.pool.acquire(task.device().index()));
                  CompletableFuture<?> unusedMarking =
                      CompletableFuture.runAsync(() -> markWhenWaiting(task, marks));
                  assertThrows(
                      TaskKilledException.class,
                      () -> task.acquire(options -> options.timeout(Duration.ofDays(1))));
                  assertFalse(Thread.interrupted());
                  return Files.createFile(Path.of(marks, "woken")).toString();
                })
            .collectAsync();
    until(() -> Files.exists(folder.resolve("waiting")) || job.isDone());
    spark.cancelAllJobs();
    until(() -> Files.exists(folder.resolve("woken")));
    assertAllClosed(0);
  }

  private static void markWhenWaiting(GpuTask task, String marks) {
    try {
      until(() -> task.executor.pool.stats().waiting() == 1);
      Files.createFile(Path.of(marks, "waiting"));
    } catch (Exception e) {
      throw new IllegalStateException(e);
    }
  }

  @Test
  void noLeaseIsHeldAcrossABarrier() {
    String directory = folder.toString();
    List<List<String>> gathered =
        together(
                spark,
                2,
                partition -> {
                  GpuTask task = GpuTask.current();
                  // A helper thread's lease is the task's too.
                  try (Lease held = CompletableFuture.supplyAsync(task::acquire).get()) {
                    assertFails(IllegalStateException.class, task::barrier, "1 lease");
                    assertFails(IllegalStateException.class, () -> task.allGather(""), "1 lease");
                    assertFails(
                        IllegalStateException.class,
                        () -> task.resume(Path.of(directory)),
                        "1 lease");
                  }
                  // Partition 0 waits at the barrier until its helper has been refused a lease.
                  Path refused = Path.of(directory, "refused");
                  if (partition == 0) {
                    Thread waiter = Thread.currentThread();
                    CompletableFuture<?> unusedHelper =
                        CompletableFuture.runAsync(() -> acquireAtBarrier(task, waiter, refused));
                  } else {
                    until(() -> Files.exists(refused));
                  }
                  List<String> all = task.allGather("from " + partition);
                  task.acquire().close();
                  return all;
                })
            .collect();
    assertEquals(List.of(List.of("from 0", "from 1"), List.of("from 0", "from 1")), gathered);
  }

  private static void acquireAtBarrier(GpuTask task, Thread waiter, Path refused) {
    try {
      until(() -> List.of(waiter.getStackTrace()).toString().contains("BarrierTaskContext"));
      assertFails(IllegalStateException.class, task::acquire, "at a barrier");
      Files.createFile(refused);
    } catch (Exception e) {
      throw new IllegalStateException(e);
    }
  }

  @Test
  void sparksSinksGetTheFigures() {
    long leftBefore = leasesLeftOpen();
    Map<String, Long> during =
        tasks(
                spark,
                1,
                unused -> {
                  GpuTask task = GpuTask.current();
                  task.allocate(I32, 1024);
                  reachable.add(task.acquire());
                  Map<String, Long> metrics = Jobs.metrics();
                  String device = "device." + task.device().index() + ".";
                  assertEquals(task.device().ordinal(), metrics.get(device + "ordinal"));
                  assertEquals(4096, metrics.get(device + "usedBytes"));
                  assertEquals(64 << 20, metrics.get(device + "limitBytes"));
                  assertTrue(metrics.get(device + "mappedBytes") >= 4096);
                  return metrics;
                })
            .first();
    Map.of("pool.total", 2, "pool.active", 1, "pool.idle", 1, "pool.waiting", 0, "tasks.open", 1)
        .forEach((name, expected) -> assertEquals((long) expected, during.get(name), name));
    assertEquals(leftBefore + 1, leasesLeftOpen());
  }

  private long leasesLeftOpen() {
    return Jobs.metricsByExecutor(spark).values().stream()
        .mapToLong(metrics -> metrics.get("tasks.leasesLeftOpen"))
        .sum();
  }
}
