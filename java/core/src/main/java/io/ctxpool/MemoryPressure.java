package io.ctxpool;

import java.lang.management.ManagementFactory;
import java.lang.ref.WeakReference;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.ReentrantLock;
import javax.management.JMException;
import javax.management.ObjectName;
import org.jspecify.annotations.Nullable;

/**
 * The JVM's rungs of the ladder for when memory runs out: one garbage collection shared by all who
 * wait, for as long as collections find something, and then the application's callback.
 */
final class MemoryPressure {
  static final int GIVE_UP = -1;

  /** Other threads can keep making garbage while a request that will never fit keeps trying. */
  private static final int MOST_ROUNDS = 64;

  private static final int CALLED_BACK = MOST_ROUNDS + 1;

  /** Collections begun in the high half, and buffers reclaimed in the low half. */
  private static final AtomicLong progress = new AtomicLong();

  private static final ReentrantLock collecting = new ReentrantLock();

  private final @Nullable MemoryPressureListener listener;
  private final ThreadLocal<Boolean> inListener = new ThreadLocal<>();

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

  /** Takes one step, and returns the next if the allocation is worth trying again. */
  int step(int device, long bytes, int step, long before) {
    if (step == CALLED_BACK) {
      return GIVE_UP;
    }
    if (step < MOST_ROUNDS) {
      collecting.lock();
      try {
        if (progress() == before && Resource.anyHoldsMemory()) {
          collect();
        }
      } finally {
        collecting.unlock();
      }
      if ((int) progress() != (int) before) {
        return step + 1;
      }
    }
    if (listener != null && inListener.get() == null) {
      inListener.set(true);
      try {
        listener.onMemoryPressure(device, bytes);
      } finally {
        inListener.remove();
      }
    }
    return CALLED_BACK;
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
