package io.ctxpool;

import java.lang.management.ManagementFactory;
import java.lang.ref.WeakReference;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.ReentrantLock;
import javax.management.JMException;
import javax.management.ObjectName;
import org.jspecify.annotations.Nullable;

/**
 * What the JVM can do when the native library has found no room. It collects garbage, for as long
 * as that reclaims buffers, with one collection shared by all who wait. Then it calls the
 * application's listener, for as long as that frees something.
 *
 * <p>A service that evicts through its listener would pay for a collection each time. So after one
 * that found nothing, the listener goes first for a while, and a collection runs only if that was
 * not enough.
 */
final class MemoryPressure {
  static final int GIVE_UP = -1;

  /** Other threads can keep making garbage while a request that will never fit keeps trying. */
  private static final int MOST_ROUNDS = 64;

  // A step is all that one allocation has tried, packed in an int so that native code can keep it.
  // Byte 0 counts collections. Byte 1 counts races: another thread took what the listener freed.
  // The two flags say that collections, and the listener, have nothing more to give.
  private static final int RACE = 1 << 8;
  private static final int COLLECTED = 1 << 16;
  private static final int LISTENED = 1 << 17;

  private static final long SHORTEST_PAUSE_NANOS = TimeUnit.SECONDS.toNanos(1);
  private static final long LONGEST_PAUSE_NANOS = TimeUnit.SECONDS.toNanos(64);

  /** Collections begun in the high half, and buffers reclaimed in the low half. */
  private static final AtomicLong progress = new AtomicLong();

  private static final ReentrantLock collecting = new ReentrantLock();

  private final @Nullable MemoryPressureListener listener;
  private final ThreadLocal<Boolean> inListener = new ThreadLocal<>();

  /** Set once it has opened. */
  volatile long runtime;

  /** How long after the latest fruitless collection the listener goes first. */
  private volatile long pauseNanos;

  private volatile long fruitlessAt;

  MemoryPressure(@Nullable MemoryPressureListener listener) {
    this.listener = listener;
  }

  /** Read before an attempt, to tell afterwards what has happened since. */
  static long progress() {
    return progress.get();
  }

  static void reclaimedMemory() {
    progress.updateAndGet(value -> (value & ~0xffffffffL) | ((value + 1) & 0xffffffffL));
  }

  /**
   * Tries the next remedy, and returns the step to pass if the allocation fails again, or {@link
   * #GIVE_UP}.
   *
   * @param step 0 at first
   * @param before {@link #progress} from before the allocation was tried
   * @param willWait whether the request goes on waiting in a queue rather than fail, so that no
   *     collection is needed as a last resort
   */
  int step(int device, long bytes, int step, long before, boolean willWait) {
    MemoryPressureListener asked =
        (step & LISTENED) == 0 && inListener.get() == null ? listener : null;
    boolean mayCollect =
        asked == null
            ? !willWait
            : pauseNanos == 0 || System.nanoTime() - fruitlessAt >= pauseNanos;
    if (mayCollect && (step & COLLECTED) == 0 && step % RACE < MOST_ROUNDS) {
      if (collectShared(before)) {
        return step + 1;
      }
      step |= COLLECTED;
    }
    if (asked == null) {
      // Others may have freed something while this thread waited for the collection.
      return (step & LISTENED) == 0 ? step | LISTENED : GIVE_UP;
    }
    MemoryStats was = new MemoryStats(NativeRuntime.memoryStats(runtime, device));
    inListener.set(true);
    try {
      asked.onMemoryPressure(device, bytes);
    } finally {
      inListener.remove();
    }
    MemoryStats now = new MemoryStats(NativeRuntime.memoryStats(runtime, device));
    if (now.usedBytes() < was.usedBytes() || now.pinnedBytes() < was.pinnedBytes()) {
      return step;
    }
    boolean raced = now.frees() != was.frees() && step % COLLECTED / RACE < MOST_ROUNDS;
    return raced ? step + RACE : step | LISTENED;
  }

  /**
   * Collects, unless another thread has since {@code before}, and says whether anything has been
   * reclaimed since.
   */
  private boolean collectShared(long before) {
    collecting.lock();
    try {
      if (progress() == before && Resource.anyHoldsMemory()) {
        collect();
        fruitlessAt = System.nanoTime();
        pauseNanos = Math.min(Math.max(2 * pauseNanos, SHORTEST_PAUSE_NANOS), LONGEST_PAUSE_NANOS);
      }
      boolean reclaimed = (int) progress() != (int) before;
      if (reclaimed) {
        pauseNanos = 0;
      }
      return reclaimed;
    } finally {
      collecting.unlock();
    }
  }

  /** Collects garbage, and reclaims what that found before returning. */
  static void collect() {
    collecting.lock();
    try {
      progress.addAndGet(1L << 32);
      WeakReference<Object> canary = new WeakReference<>(new Object());
      System.gc();
      if (!canary.refersTo(null)) {
        collectByCommand();
      }
      Daemons.sweep();
    } finally {
      collecting.unlock();
    }
  }

  /** Works under -XX:+DisableExplicitGC, which turns System.gc() into nothing. */
  private static void collectByCommand() {
    try {
      ObjectName commands = new ObjectName("com.sun.management:type=DiagnosticCommand");
      ManagementFactory.getPlatformMBeanServer().invoke(commands, "gcRun", null, null);
    } catch (JMException e) {
      Events.LOG.log(System.Logger.Level.DEBUG, "this JVM cannot be made to collect garbage", e);
    }
  }
}
