package io.ctxpool;

import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * A function of a context, with a priority, a preferred device and dependencies. It runs under a
 * lease, and has finished when the work that it enqueued there has.
 *
 * <p>A task never changes: each option returns a new one. It can be submitted any number of times.
 *
 * @param <T> what it returns
 */
public final class Task<T extends @Nullable Object> {
  /**
   * What a task does.
   *
   * @param <T> what it returns
   */
  @FunctionalInterface
  public interface Body<T extends @Nullable Object> {
    /** Runs on one of the library's threads. The context is valid until this returns. */
    T run(Context ctx) throws Exception;
  }

  /** What a task with no result does. */
  @FunctionalInterface
  public interface Action {
    /** Runs on one of the library's threads. The context is valid until this returns. */
    void run(Context ctx) throws Exception;
  }

  final Body<T> body;
  final int priority;

  /** -1 for any. */
  final int device;

  final @Nullable Scope scope;

  /** Empty for none. */
  final String name;

  /** Its dependencies: futures, and names in its batch. */
  private final @Nullable Link after;

  /** A list that grows at its head, so that adding to a task does not copy what it has. */
  private record Link(Object dependency, @Nullable Link next) {}

  private Task(
      Body<T> body,
      int priority,
      int device,
      @Nullable Scope scope,
      String name,
      @Nullable Link after) {
    this.body = body;
    this.priority = priority;
    this.device = device;
    this.scope = scope;
    this.name = name;
    this.after = after;
  }

  /** A task of priority 0 for any device. Whatever its body throws fails it. */
  public static <T extends @Nullable Object> Task<T> of(Body<T> body) {
    return new Task<>(Objects.requireNonNull(body, "body"), 0, -1, null, "", null);
  }

  /** A task with no result. */
  @SuppressWarnings("NullAway") // It does not see that this body's type is nullable.
  public static Task<@Nullable Void> running(Action action) {
    Objects.requireNonNull(action, "action");
    return Task.<@Nullable Void>of(
        ctx -> {
          action.run(ctx);
          return null;
        });
  }

  /** One kernel launch. It prefers the device of its buffers. */
  public static Task<@Nullable Void> launch(Launch launch) {
    Task<@Nullable Void> task = running(ctx -> ctx.launch(launch));
    return launch.buffers.isEmpty()
        ? task
        : task.preferDevice(launch.buffers.get(0).device().index());
  }

  /** Of the tasks that are ready, the highest starts first. */
  public Task<T> priority(int priority) {
    return new Task<>(body, priority, device, scope, name, after);
  }

  /** Runs it on this device, unless that is poisoned. */
  public Task<T> preferDevice(int device) {
    if (device < 0) {
      throw new IllegalArgumentException("a device's index cannot be negative, but is " + device);
    }
    return new Task<>(body, priority, device, scope, name, after);
  }

  /**
   * Promises that it writes no named buffer outside {@code scope}, so that other scopes'
   * checkpoints neither wait for it nor hold it. A call that breaks the promise is refused. An
   * evictable scope is on its device while the task runs, and that device is the default.
   */
  public Task<T> scope(Scope scope) {
    return new Task<>(body, priority, device, Objects.requireNonNull(scope, "scope"), name, after);
  }

  /** What the other tasks of its batch call it. */
  public Task<T> named(String name) {
    if (name.isEmpty()) {
      throw new IllegalArgumentException("a task's name cannot be empty");
    }
    return new Task<>(body, priority, device, scope, name, after);
  }

  /** Starts it only once these earlier tasks have succeeded. If one fails, so does this. */
  public Task<T> after(TaskFuture<?>... earlier) {
    return following(earlier);
  }

  /** Starts it only once these tasks, from anywhere in the same batch, have succeeded. */
  public Task<T> afterNamed(String... names) {
    return following(names);
  }

  private Task<T> following(Object[] dependencies) {
    Link head = after;
    for (Object dependency : dependencies) {
      head = new Link(Objects.requireNonNull(dependency, "a dependency"), head);
    }
    return new Task<>(body, priority, device, scope, name, head);
  }

  /** The earlier tasks that it follows, in a new list. */
  List<TaskFuture<?>> earlier() {
    List<TaskFuture<?>> futures = new ArrayList<>();
    for (Link link = after; link != null; link = link.next) {
      if (link.dependency instanceof TaskFuture<?> future) {
        futures.add(future);
      }
    }
    return futures;
  }

  /** The names that it follows. */
  List<String> earlierNames() {
    List<String> names = new ArrayList<>();
    for (Link link = after; link != null; link = link.next) {
      if (link.dependency instanceof String other) {
        names.add(other);
      }
    }
    return names;
  }

  @Override
  public String toString() {
    return "Task[" + (name.isEmpty() ? "" : name + ", ") + "priority " + priority + "]";
  }
}
