package io.ctxpool;

import java.lang.System.Logger.Level;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.Condition;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.LongConsumer;
import jdk.jfr.FlightRecorder;
import org.jspecify.annotations.Nullable;

/**
 * Events from the native library: wake-ups, completed futures, log lines and JFR events. One daemon
 * thread takes them in order, and hands anything that may block to a worker.
 */
final class Events {
  static final System.Logger LOG = System.getLogger("io.ctxpool");

  /** Whoever waits for an event also looks this often, in case a logger has stalled the thread. */
  static final long RECHECK_NANOS = TimeUnit.SECONDS.toNanos(1);

  private static final AtomicLong ids = new AtomicLong();
  private static final Map<Long, Runnable> waiters = new ConcurrentHashMap<>();
  private static final Map<Long, CompletableFuture<@Nullable Void>> futures =
      new ConcurrentHashMap<>();

  private static final ReentrantLock gateLock = new ReentrantLock();
  private static final Condition gateChanged = gateLock.newCondition();
  private static final AtomicLong gateChanges = new AtomicLong();

  private Events() {}

  private static native @Nullable String next(long[] fields);

  static native void postStop();

  /** Handles events until {@link #postStop}. */
  static void pump() {
    long[] fields = new long[3];
    while (true) {
      try {
        String text = next(fields);
        switch ((int) fields[0]) {
          case 0 -> {
            return;
          }
          case 1 -> signalGateChange();
          case 2 -> Daemons.execute(MemoryPressure::collect);
          case 3 -> wake(fields[1]);
          case 4 -> complete(fields[1], (int) fields[2], text);
          case 6 -> {
            if (text != null && FlightRecorder.isInitialized()) {
              CheckpointEvent.report(text);
            }
          }
          case 7 -> {
            if (text != null && FlightRecorder.isInitialized()) {
              ResidencyEvent.report(text);
            }
          }
          default -> LOG.log(level(fields[1]), text);
        }
      } catch (RuntimeException | Error e) {
        Daemons.report(e);
      }
    }
  }

  private static Level level(long rustLevel) {
    return switch ((int) rustLevel) {
      case 1 -> Level.ERROR;
      case 2 -> Level.WARNING;
      case 3 -> Level.INFO;
      default -> Level.DEBUG;
    };
  }

  static long gateChanges() {
    return gateChanges.get();
  }

  private static void signalGateChange() {
    gateLock.lock();
    try {
      gateChanges.incrementAndGet();
      gateChanged.signalAll();
    } finally {
      gateLock.unlock();
    }
  }

  /**
   * Waits until some runtime's gate may have changed since {@link #gateChanges} gave {@code seen}.
   */
  static void awaitGateChange(long seen) {
    gateLock.lock();
    try {
      long left = RECHECK_NANOS;
      while (gateChanges() == seen && left > 0) {
        left = gateChanged.awaitNanos(left);
      }
    } catch (InterruptedException e) {
      throw Errors.interrupted(
          "a checkpoint, restore or suspension to end, or for room on the device");
    } finally {
      gateLock.unlock();
    }
  }

  /** Registers what to run, without blocking, when the native library wakes the returned id. */
  static long addWaiter(Runnable wake) {
    long id = ids.incrementAndGet();
    waiters.put(id, wake);
    return id;
  }

  static void removeWaiter(long id) {
    waiters.remove(id);
  }

  static void wake(long id) {
    Runnable wake = waiters.get(id);
    if (wake != null) {
      wake.run();
    }
  }

  /** A future that the native library completes, by the id that {@code start} passes to it. */
  static CompletableFuture<@Nullable Void> future(LongConsumer start) {
    long id = ids.incrementAndGet();
    CompletableFuture<@Nullable Void> future = new CompletableFuture<>();
    futures.put(id, future);
    try {
      start.accept(id);
    } catch (RuntimeException | Error e) {
      futures.remove(id);
      throw e;
    }
    return future;
  }

  private static void complete(long id, int code, @Nullable String error) {
    CompletableFuture<@Nullable Void> future = futures.remove(id);
    if (future == null) {
      return;
    }
    Daemons.complete(
        future,
        () -> {
          if (error != null) {
            throw Errors.create(code, error, -1, 0);
          }
          future.complete(null);
        });
  }
}
