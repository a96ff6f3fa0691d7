package io.ctxpool;

import java.time.Duration;
import java.util.Optional;
import java.util.OptionalInt;
import java.util.concurrent.CompletionException;
import org.jspecify.annotations.Nullable;

/**
 * How a task ended.
 *
 * @param <T> what the task returns
 */
public final class TaskResult<T extends @Nullable Object> {
  private static final TaskFuture.Outcome NEVER_RAN = new TaskFuture.Outcome(-1, 0, 0, null);

  private final long id;
  private final TaskFuture.Outcome outcome;
  private final @Nullable T value;
  private final @Nullable Throwable error;

  TaskResult(
      long id, TaskFuture.@Nullable Outcome outcome, @Nullable T value, @Nullable Throwable error) {
    this.id = id;
    this.outcome = outcome == null ? NEVER_RAN : outcome;
    this.value = value;
    this.error = error;
  }

  /** The same as its future's. */
  public long id() {
    return id;
  }

  /** Where it ran. Empty if it never started, or was given up while it ran. */
  public OptionalInt device() {
    return outcome.device() < 0 ? OptionalInt.empty() : OptionalInt.of(outcome.device());
  }

  /** By the device's clock, from its first call to the end of its work. */
  public Duration deviceTime() {
    return Duration.ofNanos(outcome.nanos());
  }

  /** The bytes of device buffers that its calls read or wrote, each counted once. */
  public long memoryBytes() {
    return outcome.bytes();
  }

  /**
   * What the body returned.
   *
   * @throws CompletionException with the {@link #error} as its cause, if there is one
   */
  @SuppressWarnings("NullAway") // Without an error, it is null only if the body returned that.
  public T value() {
    if (error != null) {
      throw new CompletionException("task " + id + " failed: " + error, error);
    }
    return value;
  }

  /** Why it failed, if it did. */
  public Optional<Throwable> error() {
    return Optional.ofNullable(error);
  }

  @Override
  public String toString() {
    String where = outcome.device() < 0 ? "" : " on device " + outcome.device();
    return "task " + id + where + ": " + (error != null ? error : value);
  }
}
