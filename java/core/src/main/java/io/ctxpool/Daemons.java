package io.ctxpool;

import java.lang.ref.Reference;
import java.lang.ref.ReferenceQueue;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.SynchronousQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.ReentrantLock;
import org.jspecify.annotations.Nullable;

/**
 * The library's Java threads. All are daemons, and all end after the last runtime closes, so they
 * keep neither the JVM nor a class loader alive.
 */
final class Daemons {
  /** Something to give back when its Java object becomes unreachable. */
  interface Reclaimable {
    void reclaim();
  }

  static final ReferenceQueue<Object> UNREACHABLE = new ReferenceQueue<>();

  private static final long REAP_MILLIS = 50;
  private static final long STOP_MILLIS = 2000;

  private static final Executor workers =
      new ThreadPoolExecutor(
          0,
          Integer.MAX_VALUE,
          1,
          TimeUnit.SECONDS,
          new SynchronousQueue<>(),
          work -> thread("ctxpool-worker", work));

  private static final Set<Hooks> runtimes = ConcurrentHashMap.newKeySet();
  private static final ReentrantLock startStop = new ReentrantLock();

  /** Held while something is being given back, so that a sweep does not overtake it. */
  private static final ReentrantLock reclaiming = new ReentrantLock();

  private static @Nullable Thread pump;
  private static volatile @Nullable Thread reclaimer;

  private Daemons() {}

  static Thread thread(String name, Runnable work) {
    Thread thread = new Thread(null, work, name, 0, false);
    thread.setDaemon(true);
    thread.setContextClassLoader(Daemons.class.getClassLoader());
    return thread;
  }

  /** Runs work that may block, or that is the application's, on a thread of its own. */
  static void execute(Runnable work) {
    workers.execute(work);
  }

  /**
   * Runs what completes a future on a worker, since that runs the application's dependent stages.
   * Whatever goes wrong fails the future, even if there is no thread to be had.
   */
  static void complete(CompletableFuture<?> future, Runnable completion) {
    try {
      execute(
          () -> {
            try {
              completion.run();
            } catch (RuntimeException | Error e) {
              future.completeExceptionally(e);
            }
          });
    } catch (RuntimeException | Error e) {
      future.completeExceptionally(e);
    }
  }

  /** Runs a long native call on a worker, and parks until it returns, interrupted or not. */
  static void runAndWait(Runnable call) {
    Errors.join(CompletableFuture.runAsync(call, workers));
  }

  /** Reports a failure that must not end its thread. */
  static void report(Throwable failure) {
    Thread thread = Thread.currentThread();
    thread.getUncaughtExceptionHandler().uncaughtException(thread, failure);
  }

  /** The first runtime starts the threads. */
  static void register(Hooks runtime) {
    startStop.lock();
    try {
      if (pump == null) {
        pump = thread("ctxpool-events", Events::pump);
        pump.start();
        Thread thread = thread("ctxpool-reclaim", Daemons::reclaim);
        reclaimer = thread;
        thread.start();
      }
      runtimes.add(runtime);
    } finally {
      startStop.unlock();
    }
  }

  /** The last runtime stops them. */
  static void unregister(Hooks runtime) {
    startStop.lock();
    try {
      Thread events = pump;
      if (runtimes.remove(runtime) && runtimes.isEmpty() && events != null) {
        pump = null;
        reclaimer = null;
        Events.postStop();
        // Waits for the log lines that are still queued.
        events.join(STOP_MILLIS);
      }
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    } finally {
      startStop.unlock();
    }
  }

  private static void reclaim() {
    long reaped = System.nanoTime();
    while (Thread.currentThread().equals(reclaimer)) {
      try {
        Reference<?> reference = UNREACHABLE.remove(REAP_MILLIS);
        if (reference instanceof Reclaimable lost) {
          exclusively(lost::reclaim);
        }
        if (System.nanoTime() - reaped >= TimeUnit.MILLISECONDS.toNanos(REAP_MILLIS)) {
          reaped = System.nanoTime();
          runtimes.forEach(runtime -> runtime.pools.forEach(ContextPool::reapDeadThreads));
        }
      } catch (InterruptedException e) {
        Events.LOG.log(
            System.Logger.Level.DEBUG, "the reclaiming thread goes on until the runtime closes");
      } catch (RuntimeException | Error e) {
        report(e);
      }
    }
  }

  /** Reclaims the memory that the last collection found, without waiting for it to be queued. */
  static void sweep() {
    exclusively(Resource::reclaimUnreachable);
  }

  private static void exclusively(Runnable work) {
    reclaiming.lock();
    try {
      work.run();
    } finally {
      reclaiming.unlock();
    }
  }
}
