package io.ctxpool;

import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ExecutionException;

/** The one table from the native library's errors to exceptions, and checks of common arguments. */
final class Errors {
  private Errors() {}

  /** The call has to wait for the gate. {@link Calls} does that, so users never see this. */
  static final class Blocked extends RuntimeException {
    private static final long serialVersionUID = 1;

    Blocked() {
      super(null, null, false, false);
    }
  }

  /** Called from native code. */
  static RuntimeException create(int code, String message, int device, long bytes) {
    return switch (code) {
      case 0 -> new Blocked();
      case 1 -> new IllegalArgumentException(message);
      case 2 -> new IllegalStateException(message);
      case 3 -> new PoolTimeoutException(message);
      case 4 -> new OutOfDeviceMemoryException(message, device, bytes);
      case 5 -> new CheckpointException(message);
      case 6 -> new FatalDeviceException(message);
      case 7 -> new NumericalException(message);
      case 8 -> new CancellationException(message);
      default -> new GpuException(message);
    };
  }

  /** Sets the interrupt flag again, and returns what to throw. */
  static GpuException interrupted(String waitingFor) {
    Thread.currentThread().interrupt();
    GpuException exception = new GpuException("interrupted while waiting for " + waitingFor);
    exception.initCause(new InterruptedException());
    return exception;
  }

  /**
   * Text that quotes the application's names, cut short and with its control characters escaped.
   */
  static String fitToLog(String text) {
    StringBuilder fit = new StringBuilder();
    text.codePoints()
        .limit(4000)
        .forEach(
            c -> {
              int type = Character.getType(c);
              if (type == Character.CONTROL
                  || type == Character.FORMAT
                  || type == Character.LINE_SEPARATOR
                  || type == Character.PARAGRAPH_SEPARATOR) {
                fit.append("\\u{").append(Integer.toHexString(c)).append('}');
              } else {
                fit.appendCodePoint(c);
              }
            });
    return fit.toString();
  }

  static long atLeast(long least, String what, long value) {
    if (value < least) {
      throw new IllegalArgumentException(what + " must be at least " + least + ", not " + value);
    }
    return value;
  }

  /** Waits for a future, interrupted or not, and throws what it failed with. */
  static void join(CompletableFuture<?> future) {
    try {
      future.join();
    } catch (CompletionException e) {
      throw e.getCause() instanceof RuntimeException cause ? cause : e;
    }
  }

  /**
   * Waits for a future that the native library completes, and throws its failure as the caller's
   * own.
   */
  static void await(CompletableFuture<?> future, String waitingFor) {
    try {
      future.get();
    } catch (InterruptedException e) {
      throw interrupted(waitingFor);
    } catch (ExecutionException e) {
      RuntimeException failure =
          e.getCause() instanceof RuntimeException cause ? cause : new CompletionException(e);
      failure.setStackTrace(new Throwable().getStackTrace());
      throw failure;
    }
  }

  /** A duration that must not be negative. One too long to count is as good as for ever. */
  static long nanos(String what, Duration duration) {
    if (Objects.requireNonNull(duration, what).isNegative()) {
      throw new IllegalArgumentException(what + " cannot be negative, but is " + duration);
    }
    long longest = Long.MAX_VALUE / 2;
    return duration.compareTo(Duration.ofNanos(longest)) < 0 ? duration.toNanos() : longest;
  }
}
