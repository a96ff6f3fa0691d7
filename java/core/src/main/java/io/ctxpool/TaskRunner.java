package io.ctxpool;

import io.ctxpool.TaskFuture.Outcome;
import io.ctxpool.TaskFuture.RootCause;
import java.lang.ref.Reference;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ConcurrentHashMap;
import org.jspecify.annotations.Nullable;

/**
 * Keeps the bodies of a coordinator's unfinished tasks, and runs them on daemon threads. Which task
 * runs, where and when, and how many threads there are, is for the native library to say.
 */
final class TaskRunner {
  /** Only this refers to a task's dependencies, so a chain that has finished falls apart. */
  private record Job<T extends @Nullable Object>(
      TaskFuture<T> future, Task.Body<T> body, List<TaskFuture<?>> after) {}

  final long handle;
  private final ContextPool pool;

  /** The waiter that the scheduler wakes when it wants another thread. */
  private final long spawner;

  private final Map<Long, Job<?>> jobs = new ConcurrentHashMap<>();

  TaskRunner(ContextPool pool) {
    this.pool = pool;
    this.spawner = Events.addWaiter(() -> Daemons.execute(this::work));
    try {
      this.handle = NativeCoordinator.create(pool.runtime.handle, pool.handle, spawner);
    } catch (RuntimeException e) {
      Events.removeWaiter(spawner);
      throw e;
    }
  }

  <T extends @Nullable Object> void submit(
      TaskFuture<T> future, Task<T> task, List<TaskFuture<?>> after) {
    Scope scope = task.scope;
    jobs.put(future.id(), new Job<>(future, task.body, after));
    boolean submitted = false;
    try {
      // The scheduler refuses it if a dependency has ended since the list was made. Make it again.
      while (!submitted) {
        submitted =
            NativeCoordinator.submit(
                Calls.caller(),
                handle,
                future.id(),
                task.priority,
                task.device,
                scope == null ? 0 : scope.scopeHandle,
                unfinished(after));
      }
    } finally {
      if (!submitted) {
        jobs.remove(future.id());
      }
      Reference.reachabilityFence(scope);
    }
  }

  /** The ids of those that have not ended, or null if one has failed. */
  private static long @Nullable [] unfinished(List<TaskFuture<?>> tasks) {
    long[] ids = new long[tasks.size()];
    int count = 0;
    for (TaskFuture<?> task : tasks) {
      Outcome outcome = task.outcome;
      if (outcome == null) {
        ids[count++] = task.id();
      } else if (outcome.rootCause() != null) {
        return null;
      }
    }
    return count == ids.length ? ids : Arrays.copyOf(ids, count);
  }

  private void work() {
    // Native calls return an error's code, then two numbers: from next, the task's id and its
    // context's token; from end, its nanoseconds and bytes.
    long[] fields = new long[3];
    NativeCoordinator.arrive(handle);
    while (true) {
      String refusal = NativeCoordinator.next(Calls.caller(), handle, fields);
      if (fields[1] == 0 || !runOrSkip(fields[1], fields[2], error(refusal, fields), fields)) {
        return;
      }
      // A body may have left its thread interrupted.
      var unused = Thread.interrupted();
    }
  }

  /** Returns false if the runtime has closed. */
  private boolean runOrSkip(long id, long token, @Nullable Throwable refusal, long[] fields) {
    Job<?> job = jobs.get(id);
    if (job == null) {
      return false;
    }
    try {
      if (token != 0) {
        run(job, new Context(pool, token), fields);
      } else if (refusal != null) {
        finish(job, new Outcome(-1, 0, 0, new RootCause(id, refusal)));
        job.future.completeExceptionally(refusal);
      } else {
        skip(job);
      }
    } catch (Error e) {
      // Such as an OutOfMemoryError after its body. It and its dependents must still end.
      job.future.completeExceptionally(e);
      if (jobs.containsKey(id)) {
        finish(job, new Outcome(-1, 0, 0, new RootCause(id, e)));
      }
    }
    return true;
  }

  @SuppressWarnings("NullAway") // Without an error, the value is what the body returned.
  private <T extends @Nullable Object> void run(Job<T> job, Context ctx, long[] fields) {
    T value = null;
    Throwable error = null;
    try {
      value = job.future.isDone() ? job.future.join() : job.body.run(ctx);
    } catch (Throwable thrown) {
      error = thrown;
    }
    Throwable late = error(NativeCoordinator.end(handle, ctx.token, fields), fields);
    error = error != null ? error : late;
    if (error == null && job.future.isCompletedExceptionally()) {
      error = new CancellationException("it was cancelled while it ran");
    }
    RootCause rootCause = error == null ? null : new RootCause(job.future.id(), error);
    finish(job, new Outcome(ctx.device().index(), fields[1], fields[2], rootCause));
    if (error == null) {
      job.future.complete(value);
    } else {
      job.future.completeExceptionally(error);
    }
  }

  private void skip(Job<?> job) {
    for (TaskFuture<?> dependency : job.after) {
      Outcome outcome = dependency.outcome;
      RootCause rootCause = outcome == null ? null : outcome.rootCause();
      if (rootCause != null) {
        finish(job, new Outcome(-1, 0, 0, rootCause));
        job.future.completeExceptionally(new Skipped(rootCause));
        return;
      }
    }
  }

  /**
   * Sets the outcome first, since {@link #submit} reads it once the scheduler has forgotten the
   * task.
   */
  private void finish(Job<?> job, Outcome outcome) {
    job.future.outcome = outcome;
    NativeCoordinator.finish(handle, job.future.id(), outcome.rootCause() == null);
    jobs.remove(job.future.id());
  }

  private static @Nullable Throwable error(@Nullable String message, long[] fields) {
    return message == null ? null : Errors.create((int) fields[0], message, -1, 0);
  }

  /** Fails every future that is left, once the native runtime has closed. */
  void close() {
    Events.removeWaiter(spawner);
    NativeCoordinator.forget(handle);
    IllegalStateException closed = new IllegalStateException("the runtime is closed");
    for (Job<?> job : List.copyOf(jobs.values())) {
      jobs.remove(job.future.id());
      if (job.future.getNumberOfDependents() == 0) {
        job.future.completeExceptionally(closed);
      } else {
        // Dependent stages are the application's code, and may wait for the close or each other.
        Daemons.execute(() -> job.future.completeExceptionally(closed));
      }
    }
  }

  /** It has no stack, which would show only a worker's loop. */
  private static final class Skipped extends CancellationException {
    private static final long serialVersionUID = 1;

    @SuppressWarnings("UnnecessaryInitCause") // CancellationException has no constructor for one.
    Skipped(RootCause rootCause) {
      super(
          "this task did not run, because it depends on task " + rootCause.id() + ", which failed");
      initCause(rootCause.error());
    }

    @Override
    public synchronized Throwable fillInStackTrace() {
      return this;
    }
  }
}
