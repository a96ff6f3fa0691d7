package io.ctxpool.spark;

import io.ctxpool.GpuRuntime;
import java.util.Map;
import java.util.function.Function;
import org.apache.spark.TaskFailedReason;
import org.apache.spark.api.plugin.ExecutorPlugin;
import org.apache.spark.api.plugin.PluginContext;
import org.jspecify.annotations.Nullable;

/** Starts and stops the executor's runtime, and lets tasks find it. */
final class ExecutorHooks implements ExecutorPlugin {
  private static volatile @Nullable ExecutorHooks installed;

  private final Function<GpuRuntime.Builder, GpuRuntime> opener;
  private @Nullable ExecutorRuntime executor;
  private @Nullable IllegalArgumentException badSetting;

  ExecutorHooks(Function<GpuRuntime.Builder, GpuRuntime> opener) {
    this.opener = opener;
  }

  static ExecutorRuntime executor() {
    ExecutorHooks hooks = installed;
    if (hooks == null) {
      throw new IllegalStateException(
          "this executor has no ctxpool runtime: add "
              + CtxpoolPlugin.class.getName()
              + " to spark.plugins");
    }
    if (hooks.executor == null) {
      throw new IllegalStateException(
          "this executor could not open its ctxpool runtime: " + hooks.badSetting,
          hooks.badSetting);
    }
    return hooks.executor;
  }

  @Override
  public void init(PluginContext context, Map<String, String> fromDriver) {
    try {
      executor = new ExecutorRuntime(context, opener);
    } catch (IllegalArgumentException e) {
      // Any other failure ends this executor, and Spark starts another. A bad setting would end
      // every
      // one, with the reason only in their own logs. So it fails the tasks, which the driver sees.
      badSetting = e;
    }
    installed = this;
  }

  // Spark calls these two before it reports the task, and so before the slot gets another.

  @Override
  public void onTaskSucceeded() {
    endIfPoisoned();
  }

  @Override
  public void onTaskFailed(TaskFailedReason reason) {
    endIfPoisoned();
  }

  @Override
  public void shutdown() {
    if (equals(installed)) {
      installed = null;
    }
    if (executor != null) {
      executor.close();
    }
  }

  private void endIfPoisoned() {
    if (executor != null) {
      executor.endIfPoisoned();
    }
  }
}
