package io.ctxpool;

import java.lang.System.Logger.Level;
import java.util.concurrent.atomic.AtomicLong;
import jdk.jfr.Category;
import jdk.jfr.DataAmount;
import jdk.jfr.Description;
import jdk.jfr.Event;
import jdk.jfr.Label;
import jdk.jfr.Name;
import jdk.jfr.StackTrace;
import org.jspecify.annotations.Nullable;

/** Counts and reports what one runtime has had to take back. */
final class Leaks {
  @Name("io.ctxpool.Reclaim")
  @Label("GPU Reclaim")
  @Description("A lease or buffer that was never closed, or a dead thread's context")
  @Category("ctxpool")
  @StackTrace(false)
  static final class ReclaimEvent extends Event {
    @Label("Kind")
    String kind = "";

    @Label("Holder")
    String holder = "";

    @Label("Size")
    @DataAmount
    long bytes;
  }

  private static final String HINT = ". Set ctxpool.leakDetection=true to see where it came from";

  private final boolean detecting;
  private final AtomicLong buffers = new AtomicLong();

  Leaks(boolean detecting) {
    this.detecting = detecting;
  }

  /** The current stack, if leak detection is on. */
  @Nullable Throwable origin(String what) {
    return detecting ? new Throwable(what) : null;
  }

  long buffers() {
    return buffers.get();
  }

  void buffer(long bytes, @Nullable Throwable origin) {
    long count = buffers.incrementAndGet();
    record("buffer", "", bytes);
    // Some programs leave all their buffers to the collector, so only a few get a warning.
    Level level = origin != null || Long.bitCount(count) == 1 ? Level.WARNING : Level.DEBUG;
    if (Events.LOG.isLoggable(level)) {
      log(
          level,
          "reclaimed a leaked buffer of "
              + bytes
              + " bytes that was never closed ("
              + count
              + " so far)",
          origin);
    }
  }

  void lease(String pool, String holder, @Nullable Throwable origin) {
    record("lease", holder, 0);
    log(
        Level.WARNING,
        "reclaimed a leaked lease of " + pool + " that \"" + holder + "\" never closed",
        origin);
  }

  void deadThread(String holder) {
    record("dead thread", holder, 0);
  }

  private static void log(Level level, String message, @Nullable Throwable origin) {
    if (origin == null) {
      Events.LOG.log(level, Errors.fitToLog(message) + HINT);
    } else {
      Events.LOG.log(level, Errors.fitToLog(message), origin);
    }
  }

  private static void record(String kind, String holder, long bytes) {
    ReclaimEvent event = new ReclaimEvent();
    event.kind = kind;
    event.holder = holder;
    event.bytes = bytes;
    event.commit();
  }
}
