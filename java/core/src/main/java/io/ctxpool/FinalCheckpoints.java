package io.ctxpool;

import org.jspecify.annotations.Nullable;

/**
 * The shutdown hook that takes a runtime's final checkpoints and waits for its asynchronous ones,
 * and the wait for the former in a close.
 */
final class FinalCheckpoints {
  private final long runtime;
  private volatile @Nullable Thread hook;

  /** Never started: removing it as a hook tells whether the JVM is shutting down. */
  private @Nullable Thread probe;

  FinalCheckpoints(long runtime) {
    this.runtime = runtime;
  }

  synchronized void addHook() {
    if (hook == null) {
      Thread thread = Daemons.thread("ctxpool-shutdown", this::takeAndReport);
      Runtime.getRuntime().addShutdownHook(thread);
      probe = Daemons.thread("ctxpool-probe", () -> {});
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

  /** Waits for one that may have begun too late for the hook to see it. */
  void afterAsync() {
    if (hook == null || isDue()) {
      report(NativeCheckpoints.awaitWrites(runtime));
    }
  }

  /**
   * Hooks run in no order, so a close of a scope, buffer or state may come before ours has started.
   */
  void beforeClose() {
    if (hook != null && isDue() && mayWait()) {
      Operation.run(operation -> NativeCheckpoints.terminate(operation.caller, runtime));
    }
  }

  /** The hook would otherwise keep the class loader alive. */
  synchronized void removeHook() {
    if (hook != null && removeUnlessExiting(hook)) {
      hook = null;
      probe = null;
    }
  }

  private synchronized boolean isDue() {
    return probe != null && !removeUnlessExiting(probe);
  }

  /** In a callback or an interop block, the checkpoint would be waiting for this thread. */
  private boolean mayWait() {
    try {
      NativeRuntime.checkMayCut(Calls.caller(), runtime);
      return true;
    } catch (IllegalStateException inTheWayOrClosed) {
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
