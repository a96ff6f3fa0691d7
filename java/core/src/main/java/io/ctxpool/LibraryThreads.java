package io.ctxpool;

import java.util.Deque;
import java.util.concurrent.ConcurrentLinkedDeque;
import java.util.concurrent.locks.LockSupport;
import java.util.function.LongSupplier;
import org.jspecify.annotations.Nullable;

/**
 * The threads on which one allocator's library is called: as many as have ever been inside at once.
 *
 * <p>Libraries keep device memory for each thread that they have seen. ONNX Runtime keeps a cuBLAS
 * and a cuDNN handle, 74 MiB on Hopper, until its session closes. So a thread here never ends
 * before then either.
 */
final class LibraryThreads {
  private final Deque<Worker> idle = new ConcurrentLinkedDeque<>();

  /** Parks until {@code call} has ended on one of them, interrupted or not. */
  long call(LongSupplier call) {
    Worker worker = idle.pollFirst();
    if (worker == null) {
      worker = new Worker();
      worker.thread.start();
    }
    try {
      return worker.call(call);
    } finally {
      idle.addFirst(worker);
    }
  }

  /** After the last call. */
  void stop() {
    for (Worker worker : idle) {
      worker.stopped = true;
      LockSupport.unpark(worker.thread);
    }
  }

  private static final class Worker {
    final Thread thread = Daemons.thread("ctxpool-library", this::work);
    volatile boolean stopped;

    /** Set by the caller and cleared by the worker, which orders the other fields. */
    private volatile @Nullable LongSupplier job;

    private @Nullable Thread caller;
    private long result;
    private @Nullable Throwable failure;

    long call(LongSupplier call) {
      caller = Thread.currentThread();
      failure = null;
      job = call;
      LockSupport.unpark(thread);
      boolean interrupted = false;
      while (job != null) {
        LockSupport.park(this);
        interrupted |= Thread.interrupted();
      }
      caller = null;
      if (interrupted) {
        Thread.currentThread().interrupt();
      }
      if (failure instanceof Error error) {
        throw error;
      } else if (failure instanceof RuntimeException exception) {
        throw exception;
      }
      return result;
    }

    private void work() {
      while (!stopped) {
        if (!runJob()) {
          var unused = Thread.interrupted();
          LockSupport.park(this);
        }
      }
    }

    private boolean runJob() {
      LongSupplier call = job;
      if (call == null) {
        return false;
      }
      Thread waiting = caller;
      try {
        result = call.getAsLong();
      } catch (RuntimeException | Error e) {
        failure = e;
      }
      job = null;
      LockSupport.unpark(waiting);
      return true;
    }
  }
}
