package io.ctxpool.spark;

import io.ctxpool.ContextPool;
import io.ctxpool.Device;
import io.ctxpool.GpuRuntime;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import java.util.function.Function;
import org.apache.spark.TaskContext;
import org.apache.spark.api.plugin.PluginContext;
import org.apache.spark.util.TaskCompletionListener;

/** One executor's runtime, its pool, and the tasks that are using them. */
final class ExecutorRuntime {
  private static final long WATCH_NANOS = 200_000_000;

  final GpuRuntime runtime;
  final ContextPool pool;
  final Metrics metrics;

  private final Map<Long, GpuTask> tasks = new ConcurrentHashMap<>();
  private final ExecutorExit exit;
  private volatile boolean closed;

  ExecutorRuntime(PluginContext context, Function<GpuRuntime.Builder, GpuRuntime> opener) {
    ExecutorSettings settings = new ExecutorSettings(context.conf(), context.resources());
    runtime = opener.apply(settings.runtime);
    try {
      pool = runtime.pool(settings.pool.build());
      metrics = new Metrics(context.metricRegistry(), runtime, pool, tasks::size);
    } catch (RuntimeException e) {
      runtime.close();
      throw e;
    }
    exit = new ExecutorExit(context);
    Thread watcher = new Thread(this::watch, "ctxpool-spark-watch");
    watcher.setDaemon(true);
    watcher.start();
  }

  GpuTask task(TaskContext context) {
    long id = context.taskAttemptId();
    GpuTask known = tasks.get(id);
    if (known != null) {
      return known;
    }
    GpuTask task = new GpuTask(this, context, deviceFor(context));
    known = tasks.putIfAbsent(id, task);
    if (known != null) {
      return known;
    }
    // Spark calls this however the task ends, and at once if it has ended already.
    TaskCompletionListener atEnd =
        ended -> {
          try {
            task.end();
          } finally {
            tasks.remove(id);
          }
        };
    context.addTaskCompletionListener(atEnd);
    return task;
  }

  private Device deviceFor(TaskContext context) {
    int[] assigned = ExecutorSettings.ordinals(context.resourcesJMap());
    if (assigned.length > 1) {
      throw new IllegalStateException(
          "a GpuTask has one GPU, but Spark assigned %d: set spark.task.resource.gpu.amount to 1 or less"
              .formatted(assigned.length));
    }
    // There are several if the card is partitioned, or if Spark does not schedule GPUs.
    List<Device> choices =
        runtime.devices().stream()
            .filter(device -> assigned.length == 0 || device.ordinal() == assigned[0])
            .toList();
    if (choices.isEmpty()) {
      throw new IllegalStateException(
          "Spark assigned GPU " + assigned[0] + ", which is not in " + runtime);
    }
    return choices.get(context.partitionId() % choices.size());
  }

  void endIfPoisoned() {
    try {
      runtime.health().problem().ifPresent(exit::because);
    } catch (IllegalStateException closedAlready) {
      // The executor is stopping. If a poisoned device is why, no task may be reported meanwhile.
      exit.joinIfBegun();
    }
  }

  /** Spark tells nobody when it kills a task, and a task may swallow a fatal error. */
  private void watch() {
    while (!closed) {
      tasks.values().forEach(task -> task.leases.wakeIfKilled());
      endIfPoisoned();
      LockSupport.parkNanos(WATCH_NANOS);
    }
  }

  void close() {
    closed = true;
    runtime.close();
  }
}
