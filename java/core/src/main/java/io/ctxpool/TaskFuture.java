package io.ctxpool;

import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import org.jspecify.annotations.Nullable;

/**
 * A task that has been submitted. It completes with what the body returned or threw, once the
 * task's work on the device has finished.
 *
 * <p>If a dependency fails, it completes with a {@link CancellationException} whose cause is that
 * failure. Cancelling it before it starts keeps it from running, and in their turn its dependants;
 * a body that has started is not interrupted. A task's body may wait only for tasks that it
 * submitted. A {@link Checkpointable} that waits for one that has not started gets an {@link
 * IllegalStateException}, since none starts until it has returned.
 *
 * @param <T> what the task returns
 */
public final class TaskFuture<T extends @Nullable Object> extends CompletableFuture<T> {
  /** Where it ran, what it used, and why it failed if it did. The device is -1 if it never ran. */
  record Outcome(int device, long nanos, long bytes, @Nullable RootCause rootCause) {}

  /** The task that failed first in a chain of dependants, and why. */
  record RootCause(long id, Throwable error) {}

  final Coordinator coordinator;
  volatile @Nullable Outcome outcome;
  private final long id;

  TaskFuture(Coordinator coordinator, long id) {
    this.coordinator = coordinator;
    this.id = id;
  }

  /** Unique within its coordinator. */
  public long id() {
    return id;
  }

  @Override
  public T get() throws InterruptedException, ExecutionException {
    checkMayAwait();
    return super.get();
  }

  @Override
  public T join() {
    checkMayAwait();
    return super.join();
  }

  private void checkMayAwait() {
    if (!isDone()) {
      coordinator.checkMayAwait(id);
    }
  }

  /**
   * Waits for the task to end, and says how it did. The task's own error is not thrown.
   *
   * @throws GpuException if the thread is interrupted
   */
  public TaskResult<T> result() {
    try {
      T value = get();
      return new TaskResult<>(id, outcome, value, null);
    } catch (ExecutionException | CancellationException failure) {
      // The error as it was given, which get() wraps differently on different JDKs.
      Throwable error = handle((value, cause) -> cause).join();
      return new TaskResult<>(id, outcome, null, error);
    } catch (InterruptedException e) {
      throw Errors.interrupted("task " + id);
    }
  }
}
