package io.ctxpool;

import java.nio.ByteBuffer;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import org.jspecify.annotations.Nullable;

/**
 * A compute stream, a copy stream and scratch memory on one device.
 *
 * <p>Calls enqueue work and return, in order with every other context's use of the same buffers. On
 * return {@code upload} has consumed its source and {@code download} has filled its target; only
 * the {@code Async} calls differ. Calls from several threads are serialised. Once the context has
 * gone back to its pool they throw {@link IllegalStateException}.
 *
 * <p>Device memory is little-endian. The bytes of a {@link ByteBuffer} are copied as they are,
 * whatever its {@link ByteBuffer#order() order}.
 */
public sealed class Context permits Lease {
  private static final boolean UPLOAD = true;
  private static final boolean DOWNLOAD = false;

  final ContextPool pool;
  final long token;

  Context(ContextPool pool, long token) {
    this.pool = pool;
    this.token = token;
  }

  /** The device that it works on. */
  public Device device() {
    return pool.deviceOf(token);
  }

  /** The compute stream's {@code CUstream}. Use it only inside a lease or an interop block. */
  public long streamHandle() {
    return calls().get(caller -> NativeContext.streamHandle(caller, pool.handle, token));
  }

  /**
   * Fills a buffer of {@code F32} or {@code C64}, or rounding one of {@code F16} or {@code BF16},
   * from an array of the same size.
   */
  public void upload(DeviceBuffer buffer, float[] from) {
    transfer(UPLOAD, buffer, null, 'F', from, 0, from.length);
  }

  /** Fills part of a buffer, starting {@code offset} floats into it. */
  public void upload(DeviceBuffer buffer, long offset, float[] from, int start, int length) {
    transfer(UPLOAD, buffer, offset, 'F', from, start, length);
  }

  /** Fills a buffer of {@code F64} from an array of the same size. */
  public void upload(DeviceBuffer buffer, double[] from) {
    transfer(UPLOAD, buffer, null, 'D', from, 0, from.length);
  }

  /** Fills part of a buffer, starting {@code offset} doubles into it. */
  public void upload(DeviceBuffer buffer, long offset, double[] from, int start, int length) {
    transfer(UPLOAD, buffer, offset, 'D', from, start, length);
  }

  /** Fills a buffer of {@code I64} or {@code U64} from an array of the same size. */
  public void upload(DeviceBuffer buffer, long[] from) {
    transfer(UPLOAD, buffer, null, 'J', from, 0, from.length);
  }

  /** Fills part of a buffer, starting {@code offset} longs into it. */
  public void upload(DeviceBuffer buffer, long offset, long[] from, int start, int length) {
    transfer(UPLOAD, buffer, offset, 'J', from, start, length);
  }

  /** Fills a buffer of {@code I32} or {@code U32} from an array of the same size. */
  public void upload(DeviceBuffer buffer, int[] from) {
    transfer(UPLOAD, buffer, null, 'I', from, 0, from.length);
  }

  /** Fills part of a buffer, starting {@code offset} ints into it. */
  public void upload(DeviceBuffer buffer, long offset, int[] from, int start, int length) {
    transfer(UPLOAD, buffer, offset, 'I', from, start, length);
  }

  /**
   * Fills a buffer of {@code I16}, {@code U16}, {@code F16} or {@code BF16} from an array of the
   * same size.
   */
  public void upload(DeviceBuffer buffer, short[] from) {
    transfer(UPLOAD, buffer, null, 'S', from, 0, from.length);
  }

  /** Fills part of a buffer, starting {@code offset} shorts into it. */
  public void upload(DeviceBuffer buffer, long offset, short[] from, int start, int length) {
    transfer(UPLOAD, buffer, offset, 'S', from, start, length);
  }

  /** Fills a buffer of any type from an array of the same size. */
  public void upload(DeviceBuffer buffer, byte[] from) {
    transfer(UPLOAD, buffer, null, 'B', from, 0, from.length);
  }

  /** Fills part of a buffer, starting {@code offset} bytes into it. */
  public void upload(DeviceBuffer buffer, long offset, byte[] from, int start, int length) {
    transfer(UPLOAD, buffer, offset, 'B', from, start, length);
  }

  /** Fills a buffer from the remaining bytes, as many as it has. The position does not move. */
  public void upload(DeviceBuffer buffer, ByteBuffer from) {
    transfer(UPLOAD, buffer, null, from);
  }

  /** Fills part of a buffer, starting {@code offset} bytes into it. The position does not move. */
  public void upload(DeviceBuffer buffer, long offset, ByteBuffer from) {
    transfer(UPLOAD, buffer, offset, from);
  }

  /**
   * Reads a buffer of {@code F32}, {@code F16}, {@code BF16} or {@code C64} into an array of the
   * same size.
   */
  public void download(DeviceBuffer buffer, float[] into) {
    transfer(DOWNLOAD, buffer, null, 'F', into, 0, into.length);
  }

  /** Reads part of a buffer, starting {@code offset} floats into it. */
  public void download(DeviceBuffer buffer, long offset, float[] into, int start, int length) {
    transfer(DOWNLOAD, buffer, offset, 'F', into, start, length);
  }

  /** Reads a buffer of {@code F64} into an array of the same size. */
  public void download(DeviceBuffer buffer, double[] into) {
    transfer(DOWNLOAD, buffer, null, 'D', into, 0, into.length);
  }

  /** Reads part of a buffer, starting {@code offset} doubles into it. */
  public void download(DeviceBuffer buffer, long offset, double[] into, int start, int length) {
    transfer(DOWNLOAD, buffer, offset, 'D', into, start, length);
  }

  /** Reads a buffer of {@code I64} or {@code U64} into an array of the same size. */
  public void download(DeviceBuffer buffer, long[] into) {
    transfer(DOWNLOAD, buffer, null, 'J', into, 0, into.length);
  }

  /** Reads part of a buffer, starting {@code offset} longs into it. */
  public void download(DeviceBuffer buffer, long offset, long[] into, int start, int length) {
    transfer(DOWNLOAD, buffer, offset, 'J', into, start, length);
  }

  /** Reads a buffer of {@code I32} or {@code U32} into an array of the same size. */
  public void download(DeviceBuffer buffer, int[] into) {
    transfer(DOWNLOAD, buffer, null, 'I', into, 0, into.length);
  }

  /** Reads part of a buffer, starting {@code offset} ints into it. */
  public void download(DeviceBuffer buffer, long offset, int[] into, int start, int length) {
    transfer(DOWNLOAD, buffer, offset, 'I', into, start, length);
  }

  /**
   * Reads a buffer of {@code I16}, {@code U16}, {@code F16} or {@code BF16} into an array of the
   * same size.
   */
  public void download(DeviceBuffer buffer, short[] into) {
    transfer(DOWNLOAD, buffer, null, 'S', into, 0, into.length);
  }

  /** Reads part of a buffer, starting {@code offset} shorts into it. */
  public void download(DeviceBuffer buffer, long offset, short[] into, int start, int length) {
    transfer(DOWNLOAD, buffer, offset, 'S', into, start, length);
  }

  /** Reads a buffer of any type into an array of the same size. */
  public void download(DeviceBuffer buffer, byte[] into) {
    transfer(DOWNLOAD, buffer, null, 'B', into, 0, into.length);
  }

  /** Reads part of a buffer, starting {@code offset} bytes into it. */
  public void download(DeviceBuffer buffer, long offset, byte[] into, int start, int length) {
    transfer(DOWNLOAD, buffer, offset, 'B', into, start, length);
  }

  /** Reads a buffer into the remaining bytes, as many as it has. The position does not move. */
  public void download(DeviceBuffer buffer, ByteBuffer into) {
    transfer(DOWNLOAD, buffer, null, into);
  }

  /** Reads part of a buffer, starting {@code offset} bytes into it. The position does not move. */
  public void download(DeviceBuffer buffer, long offset, ByteBuffer into) {
    transfer(DOWNLOAD, buffer, offset, into);
  }

  /** Reads a buffer of {@code F32}, {@code F16}, {@code BF16} or {@code C64} into a new array. */
  public float[] downloadFloats(DeviceBuffer buffer) {
    float[] values =
        new float[arrayLength(buffer, (buffer.dtype() == DType.C64 ? 2 : 1) * buffer.elements())];
    download(buffer, values);
    return values;
  }

  /** Reads a buffer of {@code F64} into a new array. */
  public double[] downloadDoubles(DeviceBuffer buffer) {
    double[] values = new double[arrayLength(buffer, buffer.elements())];
    download(buffer, values);
    return values;
  }

  /** Reads a buffer of {@code I32} or {@code U32} into a new array. */
  public int[] downloadInts(DeviceBuffer buffer) {
    int[] values = new int[arrayLength(buffer, buffer.elements())];
    download(buffer, values);
    return values;
  }

  /** Reads a buffer of {@code I64} or {@code U64} into a new array. */
  public long[] downloadLongs(DeviceBuffer buffer) {
    long[] values = new long[arrayLength(buffer, buffer.elements())];
    download(buffer, values);
    return values;
  }

  /**
   * Starts filling a buffer from the start of pinned memory, on the copy stream. Later calls that
   * use the buffer go behind it. Leave the pinned bytes alone until the future completes.
   */
  public CompletableFuture<@Nullable Void> uploadAsync(DeviceBuffer buffer, PinnedBuffer from) {
    return uploadAsync(buffer, from, 0);
  }

  /** Starts filling a buffer from pinned memory, from {@code offset} bytes into that. */
  public CompletableFuture<@Nullable Void> uploadAsync(
      DeviceBuffer buffer, PinnedBuffer from, long offset) {
    return transferAsync(UPLOAD, buffer, from, offset);
  }

  /**
   * Starts copying a buffer to the start of pinned memory, on the copy stream. The bytes are there
   * when the future completes.
   */
  public CompletableFuture<@Nullable Void> downloadAsync(DeviceBuffer buffer, PinnedBuffer into) {
    return downloadAsync(buffer, into, 0);
  }

  /** Starts copying a buffer to pinned memory, from {@code offset} bytes into that. */
  public CompletableFuture<@Nullable Void> downloadAsync(
      DeviceBuffer buffer, PinnedBuffer into, long offset) {
    return transferAsync(DOWNLOAD, buffer, into, offset);
  }

  /**
   * Copies one buffer to another with the same type and number of elements. One of them may be on
   * another device. For a part, pass views.
   *
   * <p>Within a device it also converts between {@code F32}, {@code F16} and {@code BF16}, to the
   * nearest. What is too large becomes infinite.
   */
  public void copy(DeviceBuffer from, DeviceBuffer to) {
    calls().run(caller -> NativeContext.copy(caller, pool.handle, token, from.handle, to.handle));
  }

  /** Fills a buffer with zeros. */
  public void zero(DeviceBuffer buffer) {
    calls().run(caller -> NativeContext.zero(caller, pool.handle, token, buffer.handle));
  }

  /** Matrix products and vector operations. */
  public Blas blas() {
    return new Blas(target());
  }

  /** Factorisations and linear systems. */
  public Solver solver() {
    return new Solver(this);
  }

  /** Enqueues a kernel, once its arguments have been checked against its parameters. */
  public void launch(Launch launch) {
    launch.runOn(target());
  }

  /**
   * Enqueues a recording's calls, as one piece of work. Nothing is enqueued if one of its buffers
   * is closed.
   */
  public void run(Recording recording) {
    run(recording, Map.of());
  }

  /**
   * As {@link #run(Recording)}, where each value takes the place of its key, a recorded buffer of
   * the same type and shape.
   */
  public void run(Recording recording, Map<DeviceBuffer, DeviceBuffer> bindings) {
    recording.runOn(this, bindings);
  }

  /**
   * Runs code that calls other CUDA libraries, on this thread and with the device's CUDA context
   * current. What it enqueues on the lent stream is ordered with every other use of the declared
   * buffers. It cannot call this context, and a virtual thread keeps its carrier meanwhile.
   */
  public void interop(
      List<DeviceBuffer> reads, List<DeviceBuffer> writes, Consumer<Interop> block) {
    Interop.run(this, reads, writes, block);
  }

  /** Waits for the work enqueued so far. A virtual thread parks, and leaves its carrier free. */
  public void synchronize() {
    // This is isVirtual(), which needs JDK 21.
    if (Thread.currentThread().getClass().getName().equals("java.lang.VirtualThread")) {
      Errors.join(synchronizeAsync());
    } else {
      calls().run(caller -> NativeContext.synchronize(caller, pool.handle, token));
    }
  }

  /** Completes when the work enqueued so far has finished, or fails. It outlasts the lease. */
  public CompletableFuture<@Nullable Void> synchronizeAsync() {
    return Events.future(
        future ->
            calls().run(caller -> NativeContext.completion(caller, pool.handle, token, future)));
  }

  @Override
  public String toString() {
    return getClass().getSimpleName() + "[" + pool + ", device " + device().index() + "]";
  }

  Calls calls() {
    return pool.runtime.calls;
  }

  private Target target() {
    return new Target(calls(), pool.handle, token, this, null);
  }

  private static int arrayLength(DeviceBuffer buffer, long values) {
    if (values > Integer.MAX_VALUE - 8) {
      throw new IllegalArgumentException(
          buffer + " is too long for an array; download slices of it");
    }
    return (int) values;
  }

  private void transfer(
      boolean upload,
      DeviceBuffer buffer,
      @Nullable Long offset,
      char kind,
      Object host,
      int start,
      int length) {
    Objects.requireNonNull(host, "array");
    boolean whole = offset == null;
    long at = offset == null ? 0 : offset;
    calls()
        .run(
            caller ->
                NativeContext.transfer(
                    caller,
                    pool.handle,
                    token,
                    buffer.handle,
                    upload,
                    whole,
                    at,
                    kind,
                    host,
                    start,
                    length));
  }

  private void transfer(
      boolean upload, DeviceBuffer buffer, @Nullable Long offset, ByteBuffer bytes) {
    if (!upload && bytes.isReadOnly()) {
      throw new IllegalArgumentException("cannot download into a read-only ByteBuffer");
    }
    int start = bytes.position();
    int length = bytes.remaining();
    if (bytes.hasArray()) {
      transfer(upload, buffer, offset, 'B', bytes.array(), bytes.arrayOffset() + start, length);
    } else if (bytes.isDirect() && length > 0) {
      // This throws if the memory belongs to an arena that has been closed.
      var unused = bytes.get(start);
      transfer(upload, buffer, offset, 'N', bytes, start, length);
    } else {
      byte[] copy = new byte[length];
      bytes.get(start, copy);
      transfer(upload, buffer, offset, 'B', copy, 0, length);
    }
  }

  private CompletableFuture<@Nullable Void> transferAsync(
      boolean upload, DeviceBuffer buffer, PinnedBuffer pinned, long offset) {
    return Events.future(
        future ->
            calls()
                .run(
                    caller ->
                        NativeContext.transferAsync(
                            caller,
                            pool.handle,
                            token,
                            buffer.handle,
                            upload,
                            pinned.handle,
                            offset,
                            future)));
  }
}
