package io.ctxpool;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicLong;
import org.jspecify.annotations.Nullable;

/**
 * Runs tasks and matrix products over all of a runtime's devices. Its work runs under leases, so
 * memory limits, stream ordering and checkpoints hold for it too.
 *
 * <pre>{@code
 * Coordinator coordinator = gpu.coordinator();
 * TaskFuture<Void> load = coordinator.submitTask(Task.running(ctx -> ctx.upload(x, batch)).preferDevice(0));
 * TaskFuture<Double> norm =
 *     coordinator.submitTask(Task.of(ctx -> ctx.blas().nrm2(x)).preferDevice(0).after(load));
 * }</pre>
 */
public final class Coordinator {
  private final GpuRuntime runtime;
  private final TaskRunner runner;
  private final AtomicLong ids = new AtomicLong();

  Coordinator(GpuRuntime runtime) {
    int[] sizes = NativeCoordinator.poolSizes();
    PoolOptions.Builder pool = PoolOptions.builder().limited(sizes[0], sizes[1]).growth(sizes[2]);
    this.runtime = runtime;
    this.runner = new TaskRunner(runtime.pool(pool.name("coordinator").build()));
  }

  /** Queues a task of priority 0 for any device. */
  public <T extends @Nullable Object> TaskFuture<T> submitTask(Task.Body<T> body) {
    return submitTask(Task.of(body));
  }

  /**
   * Queues a task, which starts once its dependencies have succeeded and a device has room. Never
   * waits.
   *
   * @throws IllegalArgumentException for an unknown dependency or device
   * @throws IllegalStateException in a {@link Checkpointable}, during which no task can start
   */
  public <T extends @Nullable Object> TaskFuture<T> submitTask(Task<T> task) {
    if (!task.earlierNames().isEmpty()) {
      return submitAll(List.of(task)).get(0);
    }
    return start(task, check(task));
  }

  /**
   * Queues tasks that may name each other, and returns their futures in the same order.
   *
   * @throws IllegalArgumentException for a cycle, or an unknown dependency or device. None of the
   *     tasks is then queued
   */
  public <T extends @Nullable Object> List<TaskFuture<T>> submitAll(Collection<Task<T>> tasks) {
    List<Task<T>> batch = List.copyOf(tasks);
    List<String> texts = new ArrayList<>();
    int[] counts = new int[batch.size()];
    int[] priorities = new int[batch.size()];
    List<List<TaskFuture<?>>> dependencies = new ArrayList<>();
    for (int at = 0; at < batch.size(); at++) {
      Task<T> task = batch.get(at);
      List<String> names = task.earlierNames();
      dependencies.add(check(task));
      texts.add(task.name);
      texts.addAll(names);
      counts[at] = names.size();
      priorities[at] = task.priority;
    }
    int[] order = NativeCoordinator.batchOrder(texts.toArray(String[]::new), counts, priorities);
    List<TaskFuture<T>> futures = new ArrayList<>(Collections.nCopies(batch.size(), null));
    Map<String, TaskFuture<?>> named = new HashMap<>();
    for (int at : order) {
      Task<T> task = batch.get(at);
      List<TaskFuture<?>> after = dependencies.get(at);
      task.earlierNames().forEach(name -> after.add(Objects.requireNonNull(named.get(name))));
      futures.set(at, start(task, after));
      named.put(task.name, futures.get(at));
    }
    return Collections.unmodifiableList(futures);
  }

  /** {@link #submitAll}, then waits for every task. Those that failed say so in their results. */
  public <T extends @Nullable Object> List<TaskResult<T>> executeAll(Collection<Task<T>> tasks) {
    List<TaskFuture<T>> futures = submitAll(tasks);
    List<TaskResult<T>> results = new ArrayList<>(futures.size());
    // From the last, so that this thread is not woken for each task in turn.
    for (int at = futures.size() - 1; at >= 0; at--) {
      results.add(futures.get(at).result());
    }
    Collections.reverse(results);
    return Collections.unmodifiableList(results);
  }

  /** Chooses how tasks that prefer no device are spread, those already queued included. */
  public void setLoadBalancing(LoadBalancing balancing) {
    NativeCoordinator.setLoadBalancing(runner.handle, balancing.code, balancing.weights);
  }

  /** Chooses how the rows of products are shared out, and forgets the speeds measured so far. */
  public void setDistribution(Distribution distribution) {
    NativeCoordinator.setDistribution(runner.handle, distribution.code, distribution.ratios);
  }

  /** Shares out one kind of the application's own work, with measurements of its own. */
  public Splitter splitter(Distribution distribution) {
    return new Splitter(
        runtime, NativeCoordinator.splitter(runner.handle, distribution.code, distribution.ratios));
  }

  /** The figures of each device, in order. Reading them makes no driver call. */
  public List<DeviceStats> deviceStats() {
    double[] figures = NativeCoordinator.deviceStats(runner.handle);
    int each = figures.length / runtime.devices().size();
    List<DeviceStats> stats = new ArrayList<>();
    for (Device device : runtime.devices()) {
      int from = device.index() * each;
      stats.add(new DeviceStats(device, Arrays.copyOfRange(figures, from, from + each)));
    }
    return List.copyOf(stats);
  }

  /**
   * {@code a·b} for row-major matrices, with the rows shared out by the current distribution.
   * Copies overlap with compute, and the matrices may be larger than the devices' memory.
   */
  public float[] distributedMatrixMultiply(float[] a, float[] b, int aRows, int aCols, int bCols) {
    float[] c = new float[NativeCoordinator.productLength(a.length, b.length, aRows, aCols, bCols)];
    multiplyArrays(DType.F32, a, b, c, aRows, aCols, bCols);
    return c;
  }

  /** The same in double precision. */
  public double[] distributedMatrixMultiply(
      double[] a, double[] b, int aRows, int aCols, int bCols) {
    double[] c =
        new double[NativeCoordinator.productLength(a.length, b.length, aRows, aCols, bCols)];
    multiplyArrays(DType.F64, a, b, c, aRows, aCols, bCols);
    return c;
  }

  /**
   * {@code c = a·b} for {@code F32} or {@code F64} matrices at the start of pinned buffers, which
   * is the fastest way from the host.
   */
  public void distributedMatrixMultiply(
      DType dtype,
      PinnedBuffer a,
      PinnedBuffer b,
      PinnedBuffer c,
      long aRows,
      long aCols,
      long bCols) {
    runtime.calls.run(
        caller ->
            NativeCoordinator.multiplyPinned(
                caller,
                runner.handle,
                dtype.code(),
                a.handle,
                b.handle,
                c.handle,
                aRows,
                aCols,
                bCols));
  }

  /** {@code c = a·b} for matrices on any of the devices. It has finished when this returns. */
  public void distributedMatrixMultiply(DeviceBuffer a, DeviceBuffer b, DeviceBuffer c) {
    runtime.calls.run(
        caller ->
            NativeCoordinator.multiplyBuffers(caller, runner.handle, a.handle, b.handle, c.handle));
  }

  @Override
  public String toString() {
    return "Coordinator" + runtime.devices();
  }

  void checkMayAwait(long id) {
    NativeCoordinator.checkMayAwait(Calls.caller(), runner.handle, id);
  }

  void close() {
    runner.close();
  }

  private void multiplyArrays(
      DType dtype, Object a, Object b, Object c, int aRows, int aCols, int bCols) {
    runtime.calls.run(
        caller ->
            NativeCoordinator.multiplyArrays(
                caller, runner.handle, dtype.code(), a, b, c, aRows, aCols, bCols));
  }

  /** Checks what a task refers to, and returns the earlier tasks that it follows. */
  private List<TaskFuture<?>> check(Task<?> task) {
    if (task.device >= 0) {
      var unused = runtime.device(task.device);
    }
    if (task.scope != null && !task.scope.runtime().equals(runtime)) {
      throw new IllegalArgumentException(task.scope + " belongs to another runtime");
    }
    List<TaskFuture<?>> earlier = task.earlier();
    for (TaskFuture<?> dependency : earlier) {
      if (!dependency.coordinator.equals(this)) {
        throw new IllegalArgumentException(
            "unknown dependency: task " + dependency.id() + " belongs to another runtime");
      }
    }
    return earlier;
  }

  private <T extends @Nullable Object> TaskFuture<T> start(
      Task<T> task, List<TaskFuture<?>> after) {
    TaskFuture<T> future = new TaskFuture<>(this, ids.incrementAndGet());
    runner.submit(future, task, after);
    return future;
  }
}
