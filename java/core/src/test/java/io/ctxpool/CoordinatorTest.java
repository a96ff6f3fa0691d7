package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.lang.ref.WeakReference;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.OptionalInt;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.Executor;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.IntFunction;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** Tasks, on two unequal partitions of one card. */
final class CoordinatorTest extends RuntimeFixture {
  private static final int STREAMS = 4;
  private static final Task<Void> NOTHING = Task.running(ctx -> {});

  private final Semaphore release = new Semaphore(0);
  private Coordinator coordinator;

  @BeforeEach
  void partition() {
    gpu.close();
    gpu = open(oneDevice().partitions(32, 100));
    coordinator = gpu.coordinator();
  }

  @AfterEach
  void releaseTheBlockers() {
    release.release(100);
  }

  /** A task that is running until it gets a permit of {@link #release}. */
  private TaskFuture<Void> block(int device) throws InterruptedException {
    CountDownLatch started = new CountDownLatch(1);
    Task<Void> task =
        Task.running(
            ctx -> {
              started.countDown();
              release.acquire();
            });
    TaskFuture<Void> future = coordinator.submitTask(task.preferDevice(device));
    started.await();
    return future;
  }

  private static Throwable errorOf(TaskFuture<?> future) {
    return future.result().error().orElseThrow();
  }

  @Test
  void aTaskReportsItsIdDeviceTimeMemoryAndValue() {
    DeviceBuffer buffer = gpu.allocate("x", 1, DType.F32, 1024, 1024);
    Task<Boolean> task =
        Task.of(
            ctx -> {
              ctx.zero(buffer);
              return Thread.currentThread().isDaemon();
            });
    TaskFuture<Boolean> future = coordinator.submitTask(task.preferDevice(1));
    TaskResult<Boolean> result = future.result();
    assertTrue(result.value());
    assertEquals(future.id(), result.id());
    assertEquals(OptionalInt.of(1), result.device());
    assertEquals(4 * MIB, result.memoryBytes());
    assertTrue(result.deviceTime().compareTo(Duration.ZERO) > 0);
    DeviceStats stats = coordinator.deviceStats().get(1);
    assertEquals(100, stats.computeUnits());
    assertEquals(4 * MIB, stats.usedBytes());
    assertEquals(1, stats.completedTasks());
    assertEquals(0, stats.runningTasks() + stats.failedTasks());
    assertTrue(stats.utilization() > 0 && stats.tasksPerSecond() > 0, stats::toString);
  }

  @Test
  void aContextIsClosedOnceItsTaskHasEnded() {
    Context escaped = coordinator.submitTask(Task.of(ctx -> ctx)).join();
    assertFails(IllegalStateException.class, escaped::synchronize, "closed");
  }

  @Test
  void tasksRunAtTheSameTimeAcrossDevicesAndStreams() {
    CyclicBarrier all = new CyclicBarrier(2 * STREAMS);
    Task<Long> task =
        Task.of(
            ctx -> {
              all.await();
              return ctx.streamHandle();
            });
    List<TaskResult<Long>> results = coordinator.executeAll(Collections.nCopies(2 * STREAMS, task));
    assertEquals(2 * STREAMS, results.stream().map(TaskResult::value).distinct().count());
  }

  @Test
  void aBatchRunsInTheOrderOfItsNamesAndDataFollows() {
    DeviceBuffer first = gpu.allocate("first", 0, DType.I32, 3);
    DeviceBuffer second = gpu.allocate("second", 1, DType.I32, 3);
    Task<int[]> read = Task.of(ctx -> ints(ctx, second));
    Task<int[]> copy =
        Task.of(
            ctx -> {
              ctx.copy(first, second);
              return new int[0];
            });
    TaskFuture<Void> load =
        coordinator.submitTask(
            Task.running(ctx -> ctx.upload(first, filled(3, 7))).preferDevice(0));
    List<Task<int[]>> batch =
        List.of(read.afterNamed("copy").preferDevice(1), copy.named("copy").after(load));
    assertArrayEquals(filled(3, 7), coordinator.executeAll(batch).get(0).value());
  }

  @Test
  void theHighestPriorityStartsFirst() throws InterruptedException {
    for (int stream = 0; stream < STREAMS; stream++) {
      var unused = block(0);
    }
    List<Integer> order = new CopyOnWriteArrayList<>();
    List<TaskFuture<Boolean>> futures = new ArrayList<>();
    for (int priority : new int[] {0, 7, -3, 2}) {
      futures.add(
          coordinator.submitTask(
              Task.of(ctx -> order.add(priority)).priority(priority).preferDevice(0)));
    }
    release.release();
    futures.forEach(future -> assertTrue(future.join()));
    assertEquals(List.of(7, 2, 0, -3), order);
  }

  @Test
  void eachBalancingGivesItsProportions() {
    Map<LoadBalancing, Integer> onTheFirst =
        Map.of(
            LoadBalancing.equal(), 66,
            LoadBalancing.computeWeighted(), 32,
            LoadBalancing.bandwidthWeighted(), 32,
            LoadBalancing.custom(3, 1), 99);
    Task<Integer> where = Task.of(ctx -> ctx.device().index());
    onTheFirst.forEach(
        (balancing, expected) -> {
          coordinator.setLoadBalancing(balancing);
          List<TaskResult<Integer>> results =
              coordinator.executeAll(Collections.nCopies(132, where));
          assertEquals(
              132 - expected,
              results.stream().mapToInt(TaskResult::value).sum(),
              balancing::toString);
        });
    assertFails(
        IllegalArgumentException.class,
        () -> coordinator.setLoadBalancing(LoadBalancing.custom(0, 0)),
        "all zero");
  }

  @Test
  void aFailureFailsALongChainOfDependantsAndNothingElse() throws InterruptedException {
    IOException cause = new IOException("no input");
    TaskFuture<Void> gate = block(0);
    Task<Void> failing =
        Task.running(
            ctx -> {
              throw cause;
            });
    TaskFuture<Void> bad = coordinator.submitTask(failing.after(gate));
    TaskFuture<Void> last = bad;
    for (int link = 0; link < 20_000; link++) {
      last = coordinator.submitTask(NOTHING.after(last, gate));
    }
    TaskFuture<Void> bystander = coordinator.submitTask(NOTHING.after(gate));
    release.release();
    for (TaskFuture<Void> dependant : List.of(last, coordinator.submitTask(NOTHING.after(bad)))) {
      Throwable error = assertInstanceOf(CancellationException.class, errorOf(dependant));
      assertSame(cause, error.getCause());
      assertMentions(error.getMessage(), "depends on task " + bad.id());
      assertTrue(dependant.result().device().isEmpty());
    }
    assertSame(cause, errorOf(bad));
    assertSame(cause, assertThrows(CompletionException.class, bad.result()::value).getCause());
    assertTrue(bystander.result().error().isEmpty());
  }

  @Test
  void aDependencyThatFailsDuringASubmissionIsNeverTakenForASuccess() {
    AtomicInteger ran = new AtomicInteger();
    Task<Void> failing =
        Task.running(
            ctx -> {
              throw new IllegalStateException("failing");
            });
    for (int round = 0; round < 2000; round++) {
      TaskFuture<Void> bad = coordinator.submitTask(failing);
      for (int delay = 0; delay < round % 500; delay++) {
        Thread.onSpinWait();
      }
      var unused =
          coordinator.submitTask(Task.of(ctx -> ran.incrementAndGet()).after(bad)).result();
    }
    assertEquals(0, ran.get());
  }

  @Test
  void aCancelledTaskNeverRunsAndFailsItsDependants() throws InterruptedException {
    AtomicInteger ran = new AtomicInteger();
    TaskFuture<Integer> unwanted =
        coordinator.submitTask(Task.of(ctx -> ran.incrementAndGet()).after(block(0)));
    TaskFuture<Void> dependant = coordinator.submitTask(NOTHING.after(unwanted));
    assertTrue(unwanted.cancel(/* mayInterruptIfRunning= */ false));
    release.release();
    assertInstanceOf(CancellationException.class, errorOf(dependant));
    assertEquals(0, ran.get());
  }

  @Test
  void aBadBatchIsRefusedBeforeAnyOfItRuns() {
    TaskFuture<Void> foreign = open(hostDevices(1)).coordinator().submitTask(NOTHING);
    Map<String, Task<Void>> bad =
        Map.of(
            "cycle", NOTHING.named("b").afterNamed("b"),
            "unknown dependency \"typo\"", NOTHING.afterNamed("typo"),
            "two tasks", NOTHING.named("a"),
            "no device 2", NOTHING.preferDevice(2),
            "another runtime", NOTHING.after(foreign));
    bad.forEach(
        (words, task) ->
            assertFails(
                IllegalArgumentException.class,
                () -> coordinator.executeAll(List.of(NOTHING.named("a"), task)),
                words));
    assertTrue(coordinator.submitTask(NOTHING).result().error().isEmpty());
    assertEquals(
        1, coordinator.deviceStats().stream().mapToLong(DeviceStats::completedTasks).sum());
  }

  private Task<Integer> leaves(int depth) {
    return Task.of(
        ctx ->
            depth == 0
                ? 1
                : coordinator.executeAll(List.of(leaves(depth - 1), leaves(depth - 1))).stream()
                    .mapToInt(TaskResult::value)
                    .sum());
  }

  @Test
  void tasksThatWaitForTheirOwnTasksDoNotDeadlock() {
    List<Task<Integer>> trees = IntStream.range(0, 20).mapToObj(tree -> leaves(5)).toList();
    coordinator.executeAll(trees).forEach(result -> assertEquals(32, result.value()));
  }

  @Test
  void aStageThatWaitsForADependantDoesNotKeepItFromRunning() throws InterruptedException {
    TaskFuture<Void> first = block(0);
    TaskFuture<Integer> second = coordinator.submitTask(Task.of(ctx -> 42).after(first));
    CompletableFuture<Integer> stage = first.thenApply(nothing -> second.join());
    release.release();
    assertEquals(42, stage.join());
  }

  @Test
  void aFinishedChainIsNotKeptByItsLastTask() throws InterruptedException {
    TaskFuture<Void> last = coordinator.submitTask(NOTHING);
    WeakReference<Object> first = new WeakReference<>(last);
    for (int link = 0; link < 100; link++) {
      last = coordinator.submitTask(NOTHING.after(last));
    }
    last.join();
    while (!first.refersTo(null)) {
      System.gc();
      Thread.sleep(10);
    }
    assertFalse(last.isCompletedExceptionally());
  }

  @Test
  void aTaskKeepsThePromiseOfItsScope() {
    DeviceBuffer theirs = gpu.scope("theirs").allocate("w", 0, DType.F32, 1);
    Task<Void> task = Task.running(ctx -> ctx.zero(theirs)).preferDevice(0);
    assertMentions(
        errorOf(coordinator.submitTask(task.scope(gpu.scope("mine")))).getMessage(),
        "cannot write");
  }

  @Test
  void aTaskSubmittedUnderALeasePassesTheCutThatWaitsForIt(@TempDir Path directory)
      throws InterruptedException {
    DeviceBuffer step = gpu.allocate("step", 0, DType.I32, 1);
    IntFunction<Task<Void>> set =
        value -> Task.running(ctx -> ctx.upload(step, filled(1, value))).preferDevice(0);
    ContextPool pool = gpu.limitedPool(2, 2);
    Executor ownThread = work -> new Thread(work).start();
    CompletableFuture<?> saving;
    List<TaskFuture<Void>> strangers;
    try (Lease held = pool.acquire(0)) {
      saving = CompletableFuture.supplyAsync(() -> gpu.checkpoint(directory), ownThread);
      Supplier<List<TaskFuture<Void>>> onceTheCutBegins =
          () -> {
            for (var lease = pool.tryAcquire(); lease.isPresent(); lease = pool.tryAcquire()) {
              lease.get().close();
            }
            return coordinator.submitAll(
                Collections.nCopies(3 * STREAMS, set.apply(2).priority(9)));
          };
      strangers = CompletableFuture.supplyAsync(onceTheCutBegins, ownThread).join();
      // The follow-up is submitted by a worker whose own lease has ended.
      TaskFuture<Void> first = block(1);
      CompletableFuture<Void> followUp =
          first.thenCompose(v -> coordinator.submitTask(set.apply(1)));
      release.release();
      followUp.join();
      assertTrue(strangers.stream().noneMatch(TaskFuture::isDone));
    }
    saving.join();
    strangers.forEach(TaskFuture::join);
    Task<int[]> read = Task.of(ctx -> ints(ctx, step)).preferDevice(0);
    assertArrayEquals(filled(1, 2), coordinator.submitTask(read).join());
    gpu.restore(directory);
    assertArrayEquals(filled(1, 1), coordinator.submitTask(read).join());
  }

  @Test
  void aCheckpointableCanNeitherSubmitATaskNorWaitForAQueuedOne(@TempDir Path directory) {
    List<TaskFuture<Void>> queued = new ArrayList<>();
    Executor ownThread = work -> new Thread(work).start();
    gpu.register(
        "state",
        new Checkpointable() {
          @Override
          public byte[] save() {
            CompletableFuture.runAsync(() -> queued.add(coordinator.submitTask(NOTHING)), ownThread)
                .join();
            for (Executable waiting :
                List.<Executable>of(queued.get(0)::join, queued.get(0)::result)) {
              assertMentions(
                  assertThrows(IllegalStateException.class, waiting).getMessage(), "cannot wait");
            }
            return coordinator.submitTask(ctx -> new byte[1]).join();
          }

          @Override
          public void restore(byte[] state) {}
        });
    assertMentions(
        assertThrows(CheckpointException.class, () -> gpu.checkpoint(directory)).getMessage(),
        "cannot submit a task from a callback");
    queued.get(0).join();
  }

  @Test
  void tasksAndProductsWaitOutASuspension() throws InterruptedException {
    gpu.device(0).allocate("resident", DType.F32, 1);
    gpu.suspend(SuspendLevel.MEMORY);
    TaskFuture<Void> task = coordinator.submitTask(Task.running(RuntimeFixture::assertWorks));
    CompletableFuture<float[]> product =
        CompletableFuture.supplyAsync(
            () ->
                coordinator.distributedMatrixMultiply(
                    new float[] {2, 3}, new float[] {4}, 2, 1, 1));
    Thread.sleep(60);
    assertFalse(task.isDone() || product.isDone());
    gpu.resume();
    assertTrue(task.result().error().isEmpty());
    assertArrayEquals(new float[] {8, 12}, product.join());
  }

  @Test
  void aPoisonedDeviceGetsNoMoreWork() {
    GpuRuntime cards = open(hostDevices(2));
    Faults.poison(cards.handle, 0);
    assertEquals(
        OptionalInt.of(1),
        cards.coordinator().submitTask(NOTHING.preferDevice(0)).result().device());
    assertTrue(cards.coordinator().deviceStats().get(0).poisoned());
    Faults.poison(cards.handle, 1);
    assertInstanceOf(FatalDeviceException.class, errorOf(cards.coordinator().submitTask(NOTHING)));
  }

  @Test
  void closingFailsEveryPendingFuture() throws InterruptedException {
    TaskFuture<Void> running = block(0);
    TaskFuture<Void> waiting = coordinator.submitTask(NOTHING.after(running));
    CompletableFuture<Throwable> stage = waiting.handle((nothing, error) -> error);
    gpu.close();
    assertInstanceOf(IllegalStateException.class, errorOf(running));
    assertMentions(stage.join().getMessage(), "closed");
    assertFails(
        IllegalStateException.class, () -> coordinator.submitTask(NOTHING).join(), "closed");
  }

  @Test
  void aTaskCanCloseItsOwnRuntime() {
    assertMentions(
        errorOf(coordinator.submitTask(Task.running(ctx -> gpu.close()))).getMessage(), "closed");
  }

  @Test
  @NeedsGpu
  void aKernelLaunchIsATaskOnTheDeviceOfItsBuffers() {
    String source = "extern \"C\" __global__ void count(int* x) { atomicAdd(x, 1); }";
    DeviceBuffer buffer = gpu.allocate("count", 1, DType.I32, 1);
    Launch launch =
        Launch.builder(gpu.loadKernel("count", KernelSource.cuda(source))).writes(buffer).build();
    coordinator
        .executeAll(Collections.nCopies(5, Task.launch(launch)))
        .forEach(result -> assertEquals(OptionalInt.of(1), result.device()));
    assertArrayEquals(
        filled(1, 5),
        coordinator.submitTask(Task.of(ctx -> ints(ctx, buffer)).preferDevice(1)).join());
  }
}
