package io.ctxpool;

import java.lang.reflect.UndeclaredThrowableException;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;
import org.jspecify.annotations.Nullable;

/** What an interop block may hand to other CUDA libraries. None of it is valid after the block. */
public final class Interop {
  private final Calls calls;
  private final long handle;
  private final long stream;
  private volatile boolean ended;

  private Interop(Calls calls, long handle, long stream) {
    this.calls = calls;
    this.handle = handle;
    this.stream = stream;
  }

  /** The {@code CUstream}. Work on it is ordered with every other use of the declared buffers. */
  public long streamHandle() {
    if (ended) {
      throw new IllegalStateException("the interop block is closed");
    }
    return stream;
  }

  /** A {@code cublasHandle_t} that is set to the stream. Its modes are reset after the block. */
  public long cublasHandle() {
    return NativeCompute.cublasHandle(handle);
  }

  /**
   * A {@code cusolverDnHandle_t} that is set to the stream. Its modes are reset after the block.
   */
  public long cusolverHandle() {
    return NativeCompute.cusolverHandle(handle);
  }

  /**
   * Says that from here on the block writes these buffers, which it declared as read. Only the work
   * that follows waits for their other readers, such as a checkpoint's copy.
   */
  public void startWriting(List<DeviceBuffer> buffers) {
    List<DeviceBuffer> written = List.copyOf(buffers);
    calls.run(caller -> NativeCompute.startWriting(caller, handle, handles(written)));
  }

  static void run(
      Context ctx, List<DeviceBuffer> reads, List<DeviceBuffer> writes, Consumer<Interop> code) {
    List<DeviceBuffer> read = List.copyOf(reads);
    List<DeviceBuffer> written = List.copyOf(writes);
    Block block = new Block(ctx.calls(), Objects.requireNonNull(code, "block"));
    ctx.calls()
        .run(
            caller ->
                NativeCompute.interop(
                    caller, ctx.pool.handle, ctx.token, handles(read), handles(written), block));
    // Thrown only here, so that a shortage inside the block does not run it again.
    if (block.failure instanceof RuntimeException unchecked) {
      throw unchecked;
    } else if (block.failure instanceof Error error) {
      throw error;
    } else if (block.failure != null) {
      throw new UndeclaredThrowableException(block.failure);
    }
  }

  static long[] handles(List<DeviceBuffer> buffers) {
    return buffers.stream().mapToLong(buffer -> buffer.handle).toArray();
  }

  /** The application's code, and what it threw. */
  static final class Block {
    private final Calls calls;
    private final Consumer<Interop> code;
    private @Nullable Throwable failure;

    private Block(Calls calls, Consumer<Interop> code) {
      this.calls = calls;
      this.code = code;
    }

    /** Called from native code, which expects an object and ignores it. */
    @Nullable Object enter(long handle, long stream) {
      Interop lent = new Interop(calls, handle, stream);
      try {
        code.accept(lent);
      } catch (Throwable thrown) {
        failure = thrown;
      } finally {
        lent.ended = true;
      }
      return null;
    }
  }
}
