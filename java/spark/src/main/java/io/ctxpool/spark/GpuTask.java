package io.ctxpool.spark;

import io.ctxpool.AcquireOptions;
import io.ctxpool.DType;
import io.ctxpool.Device;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.Location;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;
import org.apache.spark.BarrierTaskContext;
import org.apache.spark.TaskContext;

/**
 * A Spark task's share of its executor's runtime: a device, a scope, and one owner for all its
 * leases. What it leaves open is closed when the task succeeds, fails or is cancelled.
 *
 * <pre>{@code
 * GpuTask task = GpuTask.current();
 * DeviceBuffer sums = task.getOrAllocate("sums", DType.F32, 1024);
 * try (Lease ctx = task.acquire()) {
 *   ctx.upload(sums, values);
 * }
 * }</pre>
 *
 * <p>It may be passed to the task's other threads, which then share its context.
 */
public final class GpuTask {
  final ExecutorRuntime executor;
  final TaskLeases leases;

  private final TaskContext context;
  private final Device device;
  private final Scope scope;
  private final String name;
  private final TaskResources resources;

  GpuTask(ExecutorRuntime executor, TaskContext context, Device device) {
    this.executor = executor;
    this.context = context;
    this.device = device;
    this.scope = executor.runtime.scope("task-" + context.taskAttemptId());
    this.name =
        "task %d (stage %d, partition %d)"
            .formatted(context.taskAttemptId(), context.stageId(), context.partitionId());
    this.leases = new TaskLeases(executor.pool, context, name);
    this.resources = new TaskResources(name);
    resources.add(scope);
  }

  /**
   * The task that this thread is running.
   *
   * @throws IllegalStateException outside a task, or if the executor has no {@link CtxpoolPlugin}
   */
  public static GpuTask current() {
    TaskContext context = TaskContext.get();
    if (context == null) {
      throw new IllegalStateException(
          "this thread is not running a Spark task. Call GpuTask.current() in the task, and pass"
              + " the result to its other threads");
    }
    return ExecutorHooks.executor().task(context);
  }

  /** The executor's runtime, for what outlives a task. The plugin closes it. */
  public GpuRuntime runtime() {
    return executor.runtime;
  }

  /** The GPU that Spark assigned. Where it assigned none, partitions take the devices in turn. */
  public Device device() {
    return device;
  }

  /** This attempt's own scope, which starts empty and is closed with the task. */
  public Scope scope() {
    return scope;
  }

  /** The named buffer in the task's scope and on its device, made of zeros if there is none. */
  public DeviceBuffer getOrAllocate(String name, DType dtype, long... shape) {
    return scope.getOrAllocate(name, device.index(), dtype, shape);
  }

  /** An anonymous buffer of zeros on the task's device, closed with the task at the latest. */
  public DeviceBuffer allocate(DType dtype, long... shape) {
    return closeAtEnd(device.allocate(dtype, shape));
  }

  /** Has {@code resource} closed with the task, before whatever was added earlier. */
  public <T extends AutoCloseable> T closeAtEnd(T resource) {
    resources.add(Objects.requireNonNull(resource, "resource"));
    return resource;
  }

  /**
   * A lease on the task's device, for one step. It may write no named buffer outside {@link
   * #scope}.
   *
   * @throws org.apache.spark.TaskKilledException if Spark has killed the task, or does so meanwhile
   */
  public Lease acquire() {
    return acquire(options -> {});
  }

  /**
   * As {@link #acquire()}, with a timeout or a reservation: {@code acquire(options ->
   * options.reserveBytes(n))}. The owner, device and scope are always the task's.
   */
  public Lease acquire(Consumer<AcquireOptions.Builder> configure) {
    AcquireOptions.Builder options = AcquireOptions.builder();
    configure.accept(options);
    return leases.acquire(options.owner(name).device(device.index()).scope(scope).build());
  }

  /**
   * Waits for all the tasks of this barrier stage.
   *
   * @throws IllegalStateException if the task holds a lease, which another may need to get here
   */
  public void barrier() {
    BarrierTaskContext stage = barrierContext();
    leases.atBarrier(
        () -> {
          stage.barrier();
          return true;
        });
  }

  /** As {@link #barrier}, and returns every task's message in the order of the partitions. */
  public List<String> allGather(String message) {
    Objects.requireNonNull(message, "message");
    BarrierTaskContext stage = barrierContext();
    return List.of(leases.atBarrier(() -> stage.allGather(message)));
  }

  /**
   * Restores this partition's scope from the newest complete set in {@code directory}, if there is
   * one, and returns the means to save more. Every task of a barrier stage calls this, and it is a
   * {@link #barrier}.
   *
   * @param directory on a POSIX file system that all the executors share
   * @throws io.ctxpool.CheckpointException if the set is damaged or has another number of
   *     partitions
   */
  public StageCheckpoints resume(Path directory) {
    return resume(new SetDirectory(directory));
  }

  /**
   * As {@link #resume(Path)}, in a folder or an object store. Give a folder's absolute path: a
   * location takes any other as under the executor's own working directory.
   */
  public StageCheckpoints resume(Location directory) {
    return resume(new SetDirectory(directory));
  }

  private StageCheckpoints resume(SetDirectory directory) {
    BarrierTaskContext stage = barrierContext();
    return new StageCheckpoints(this, directory, stage.partitionId(), stage.getTaskInfos().length);
  }

  @Override
  public String toString() {
    return name;
  }

  private BarrierTaskContext barrierContext() {
    if (context instanceof BarrierTaskContext stage) {
      return stage;
    }
    throw new IllegalStateException(
        name + " is not in a barrier stage: use BarrierStage.mapPartitions, or rdd.barrier()");
  }

  void end() {
    List<Lease> open = leases.end();
    executor.metrics.leasesLeftOpen.inc(open.size());
    open.forEach(resources::add);
    resources.closeAll();
  }
}
