package io.ctxpool;

import org.jspecify.annotations.Nullable;

/**
 * A runtime's shutdown hook, which waits for its asynchronous checkpoints and then takes its final
 * ones.
 */
final class FinalCheckpoints {
  private final long runtime;
  private volatile @Nullable Thread hook;

  FinalCheckpoints(long runtime) {
    this.runtime = runtime;
  }

  synchronized void addHook() {
    if (hook == null) {
      Thread thread = Daemons.thread("ctxpool-shutdown", this::takeAndReport);
      Runtime.getRuntime().addShutdownHook(thread);
      hook = thread;
    }
  }

  /** Keeps the JVM from exiting under an asynchronous checkpoint that is about to begin. */
  void beforeAsync() {
    try {
      addHook();
    } catch (IllegalStateException exiting) {
      // Its caller does the waiting, in afterAsync.
    }
  }

  /**
   * If the JVM is already exiting, the hook may have missed that checkpoint, so its caller waits.
   */
  void afterAsync() {
    if (hook == null || isExiting()) {
      report(NativeCheckpoints.awaitWrites(runtime));
    }
  }

  /**
   * Call before closing a scope, a named buffer or registered state. Shutdown hooks run in no
   * order, so the application's may get here before ours has started. The final checkpoints are
   * then taken now, while there is still something to save.
   */
  void beforeClose() {
    if (hook != null && isExiting() && mayWait()) {
      Operation.run(operation -> NativeCheckpoints.terminate(operation.caller, runtime));
    }
  }

  /** The hook would otherwise keep the class loader alive. */
  synchronized void removeHook() {
    if (hook != null && removeUnlessExiting(hook)) {
      hook = null;
    }
  }

  /** The JVM tells only by refusing to remove a hook, whether or not the thread is one. */
  private static boolean isExiting() {
    return !removeUnlessExiting(Thread.currentThread());
  }

  /** In a callback or an interop block, the checkpoint would be waiting for this thread. */
  private boolean mayWait() {
    try {
      NativeRuntime.checkMayCut(Calls.caller(), runtime);
      return true;
    } catch (IllegalStateException cannotCut) {
      return false;
    }
  }

  private static boolean removeUnlessExiting(Thread thread) {
    try {
      Runtime.getRuntime().removeShutdownHook(thread);
      return true;
    } catch (IllegalStateException exiting) {
      return false;
    }
  }

  private void takeAndReport() {
    report(NativeCheckpoints.awaitWrites(runtime));
    report(NativeCheckpoints.terminate(Calls.caller(), runtime));
  }

  /** Not through the logger, which has a shutdown hook of its own and may be gone. */
  private static void report(String[] failures) {
    for (String failure : failures) {
      Daemons.report(new CheckpointException(failure));
    }
  }
}
