package io.ctxpool.spark;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.spark.api.plugin.PluginContext;
import org.jspecify.annotations.Nullable;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Ends an executor whose device is poisoned, since it would fail every task that it was sent. */
final class ExecutorExit {
  /** Spark's own codes are below 60. */
  static final int CODE = 86;

  private static final int GRACE_SECONDS = 10;
  private static final Logger log = LoggerFactory.getLogger(CtxpoolPlugin.class);

  private final PluginContext context;
  private final AtomicReference<@Nullable String> cause = new AtomicReference<>();

  ExecutorExit(PluginContext context) {
    this.context = context;
  }

  /** Never returns, except in local mode, where the process is the application's own. */
  void because(String problem) {
    boolean first = cause.compareAndSet(null, problem);
    if (context.executorID().equals("driver")) {
      if (first) {
        log.error("In local mode there is no executor to replace: {}", problem);
      }
      return;
    }
    // The driver may not answer, and a shutdown hook may wait for the device.
    CompletableFuture<?> overdue =
        CompletableFuture.runAsync(
            () -> Runtime.getRuntime().halt(CODE),
            CompletableFuture.delayedExecutor(GRACE_SECONDS, TimeUnit.SECONDS, Runnable::run));
    if (first) {
      try {
        report(problem);
      } finally {
        System.exit(CODE);
      }
    }
    overdue.join();
  }

  /** Does as {@link #because} does, if that has been called. */
  void joinIfBegun() {
    String problem = cause.get();
    if (problem != null) {
      because(problem);
    }
  }

  private void report(String problem) {
    String message = "Executor " + context.executorID() + " is ending: " + problem;
    log.error("{}", message);
    try {
      context.ask(message);
    } catch (Exception e) {
      log.warn("The driver could not be told", e);
    }
  }
}
