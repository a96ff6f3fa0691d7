package io.ctxpool;

import java.nio.charset.StandardCharsets;
import java.util.Objects;
import java.util.concurrent.Callable;
import org.jspecify.annotations.Nullable;

/**
 * The application's {@link Checkpointable} or {@link ProgressListener}, as native code calls it. No
 * exception may reach native code, so each callback returns a byte 0 and then its result, or a byte
 * 1 and then the text of what it threw.
 */
final class Callbacks {
  private static final byte[] NOTHING = {};

  private final @Nullable Checkpointable state;
  private final @Nullable ProgressListener listener;

  /** A thread that native code attaches has no class loader of its own. */
  private final @Nullable ClassLoader loader = Thread.currentThread().getContextClassLoader();

  private Callbacks(@Nullable Checkpointable state, @Nullable ProgressListener listener) {
    this.state = state;
    this.listener = listener;
  }

  static Callbacks of(Checkpointable state) {
    return new Callbacks(Objects.requireNonNull(state, "state"), null);
  }

  static @Nullable Callbacks ofListener(@Nullable ProgressListener listener) {
    return listener == null ? null : new Callbacks(null, listener);
  }

  /** The id that this thread's own native calls will carry. Native code can only take an object. */
  long[] thread() {
    return new long[] {Calls.caller()};
  }

  byte[] save() {
    return onRequestingThread(
        () -> Objects.requireNonNull(Objects.requireNonNull(state).save(), "save() returned null"));
  }

  byte[] restore(byte[] saved) {
    return onRequestingThread(
        () -> {
          Objects.requireNonNull(state).restore(saved);
          return NOTHING;
        });
  }

  byte[] progress(long[] counts) {
    return onThisThread(
        () -> {
          Objects.requireNonNull(listener).onProgress(new Progress(counts[0], counts[1]));
          return NOTHING;
        });
  }

  /**
   * A periodic, shutdown or remote request has no such thread, so its callback runs on this one.
   */
  private byte[] onRequestingThread(Callable<byte[]> callback) {
    Operation operation = Operation.current();
    return operation == null
        ? onThisThread(callback)
        : operation.onCaller(() -> answer(callback, operation));
  }

  private byte[] onThisThread(Callable<byte[]> callback) {
    Thread thread = Thread.currentThread();
    ClassLoader before = thread.getContextClassLoader();
    thread.setContextClassLoader(loader);
    try {
      return answer(callback, null);
    } finally {
      thread.setContextClassLoader(before);
    }
  }

  private static byte[] answer(Callable<byte[]> callback, @Nullable Operation operation) {
    try {
      return tagged(0, callback.call());
    } catch (Exception | Error e) {
      if (operation != null) {
        operation.failedInCallback(e);
      }
      return tagged(1, e.toString().getBytes(StandardCharsets.UTF_8));
    }
  }

  private static byte[] tagged(int tag, byte[] bytes) {
    byte[] answer = new byte[bytes.length + 1];
    answer[0] = (byte) tag;
    System.arraycopy(bytes, 0, answer, 1, bytes.length);
    return answer;
  }
}
