package io.ctxpool.spark;

import io.ctxpool.DeviceBuffer;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.List;

/** What is to be closed when a task ends, the latest first. */
final class TaskResources {
  private static final int FEW = 64;

  private final String task;

  // Guarded by this.
  private final Deque<AutoCloseable> resources = new ArrayDeque<>();
  private int pruneAt = FEW;
  private boolean closed;

  TaskResources(String task) {
    this.task = task;
  }

  /** After the end, closes the resource and throws. */
  void add(AutoCloseable resource) {
    synchronized (this) {
      if (!closed) {
        // A long task makes and closes scratch at every step.
        if (resources.size() >= pruneAt) {
          resources.removeIf(old -> old instanceof DeviceBuffer buffer && buffer.isClosed());
          pruneAt = FEW + 2 * resources.size();
        }
        resources.push(resource);
        return;
      }
    }
    close(List.of(resource));
    throw new IllegalStateException(task + " has ended");
  }

  void closeAll() {
    List<AutoCloseable> all;
    synchronized (this) {
      closed = true;
      all = List.copyOf(resources);
      resources.clear();
    }
    close(all);
  }

  /** Closes them all, whichever fail, and even if the task was cancelled by an interrupt. */
  private void close(List<AutoCloseable> all) {
    IllegalStateException failure = null;
    boolean interrupted = false;
    for (AutoCloseable resource : all) {
      interrupted |= Thread.interrupted();
      try {
        resource.close();
      } catch (Throwable e) {
        if (failure == null) {
          failure = new IllegalStateException(task + " could not close " + resource + ": " + e, e);
        } else {
          failure.addSuppressed(e);
        }
      }
    }
    if (interrupted) {
      Thread.currentThread().interrupt();
    }
    if (failure != null) {
      throw failure;
    }
  }
}
