package io.ctxpool;

import java.util.concurrent.Callable;
import org.jspecify.annotations.Nullable;

/** One try at another library's call, which native code makes, and how it went. */
final class LibraryCall<T> {
  private final Callable<T> code;
  private final int device;

  @Nullable T result;
  @Nullable Throwable failure;

  /** Why an allocation was refused, if the call then failed. */
  @Nullable RuntimeException refusal;

  /** The bytes that the call held when it was refused, plus the block that it asked for. */
  long neededBytes;

  /**
   * The most bytes that it could get by waiting for other work to end. 0 if waiting cannot help.
   */
  long awaitableBytes;

  LibraryCall(Callable<T> code, int device) {
    this.code = code;
    this.device = device;
  }

  /** Called from native code, which no exception may reach. */
  @Nullable Throwable enter() {
    try {
      result = code.call();
    } catch (Throwable thrown) {
      failure = thrown;
    }
    return failure;
  }

  /** Called from native code, which expects an object and ignores it. */
  @Nullable Object refused(int error, String message, long bytes, long needed, long awaitable) {
    refusal = Errors.create(error, message, bytes > 0 ? device : -1, bytes);
    neededBytes = needed;
    awaitableBytes = awaitable;
    return null;
  }
}
