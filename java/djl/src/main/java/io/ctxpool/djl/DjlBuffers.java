package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.NDScope;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import io.ctxpool.Context;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Scope;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/**
 * Views buffers as arrays, copies between the two, and ties buffers and scopes to an {@link
 * NDManager}.
 *
 * <p>A copy between a buffer and a dense PyTorch array on the same device stays on that device. Any
 * other goes through host memory, and must be under 2 GiB. Either way it is in order with the work
 * before and after it, DJL's and ctxpool's alike.
 */
public final class DjlBuffers {
  /** COMPLEX64 is left out, since DJL takes it for four bytes. */
  private static final Map<DataType, DType> TYPES =
      Map.ofEntries(
          Map.entry(DataType.BOOLEAN, DType.BOOL),
          Map.entry(DataType.UINT8, DType.U8),
          Map.entry(DataType.INT8, DType.I8),
          Map.entry(DataType.UINT16, DType.U16),
          Map.entry(DataType.INT16, DType.I16),
          Map.entry(DataType.UINT32, DType.U32),
          Map.entry(DataType.INT32, DType.I32),
          Map.entry(DataType.UINT64, DType.U64),
          Map.entry(DataType.INT64, DType.I64),
          Map.entry(DataType.FLOAT16, DType.F16),
          Map.entry(DataType.BFLOAT16, DType.BF16),
          Map.entry(DataType.FLOAT32, DType.F32),
          Map.entry(DataType.FLOAT64, DType.F64));

  private DjlBuffers() {}

  /**
   * Has the manager close the buffer when it closes itself, and returns the buffer.
   *
   * @throws IllegalStateException if the manager is closed or capped. The buffer stays open
   */
  public static DeviceBuffer attach(NDManager manager, DeviceBuffer buffer) {
    manager.attachInternal(NDManager.nextUid(), Objects.requireNonNull(buffer, "buffer"));
    return buffer;
  }

  /** As {@link #attach(NDManager, DeviceBuffer)}, for a scope and all that is in it. */
  public static Scope attach(NDManager manager, Scope scope) {
    manager.attachInternal(NDManager.nextUid(), Objects.requireNonNull(scope, "scope"));
    return scope;
  }

  /**
   * The type of a buffer that holds elements of this type.
   *
   * @throws IllegalArgumentException for strings and complex numbers
   */
  public static DType dtype(DataType type) {
    DType dtype = TYPES.get(type);
    if (dtype == null) {
      throw new IllegalArgumentException("an NDArray of " + type + " cannot be copied");
    }
    return dtype;
  }

  /**
   * An array of the manager whose elements are the buffer's own. It sees the work that has been
   * enqueued on the buffer so far; {@link #run} orders its use with later work.
   *
   * <p>The memory stays allocated until the manager closes, even if the buffer closes first. Where
   * the buffer's scope is evictable, or its runtime can be suspended, use the view and its slices
   * only in a lease that names that scope.
   *
   * @throws IllegalArgumentException unless the manager is PyTorch's, and on the buffer's device
   */
  public static NDArray view(Context ctx, DeviceBuffer buffer, NDManager manager) {
    if (!TorchInterop.isPyTorch(manager)) {
      throw new IllegalArgumentException(
          "only PyTorch's arrays can view a buffer, not %s's; toArray makes a copy"
              .formatted(manager.getEngine().getEngineName()));
    }
    dataType(buffer, manager);
    Device place = TorchInterop.placeOf(buffer.device());
    if (!place.equals(manager.getDevice())) {
      throw new IllegalArgumentException(
          "a view of %s needs a manager on %s, not %s"
              .formatted(buffer, place, manager.getDevice()));
    }
    TorchInterop.checkEngine(buffer.device());
    return TorchArrays.view(ctx, buffer, buffer.retain(), manager);
  }

  /**
   * Runs DJL code as an {@linkplain Context#interop interop block}, with PyTorch on the context's
   * stream. Its work is in order with every other use of the declared buffers, and with DJL's work
   * before and after the block. It cannot call this context.
   *
   * @throws IllegalStateException if there is no PyTorch engine that can use the context's device
   */
  public static void run(
      Context ctx, List<DeviceBuffer> reads, List<DeviceBuffer> writes, Runnable code) {
    Objects.requireNonNull(code, "code");
    TorchInterop.checkEngine(ctx.device());
    TorchInterop.run(ctx, reads, writes, code);
  }

  /** A copy in a new anonymous buffer on the context's device, attached to the array's manager. */
  public static DeviceBuffer toBuffer(Context ctx, NDArray array) {
    DeviceBuffer buffer =
        ctx.device().allocateUninitialized(dtype(array.getDataType()), array.getShape().getShape());
    try {
      copy(ctx, array, buffer);
      return attach(array.getManager(), buffer);
    } catch (RuntimeException e) {
      buffer.close();
      throw e;
    }
  }

  /** A copy in a new array of the manager. */
  public static NDArray toArray(Context ctx, DeviceBuffer buffer, NDManager manager) {
    DataType type = dataType(buffer, manager);
    Shape shape = new Shape(buffer.shape());
    if (!isOnSameDevice(manager, manager.getDevice(), buffer)) {
      return manager.create(download(ctx, buffer, manager), shape, type);
    }
    NDArray array = manager.create(shape, type);
    try {
      TorchArrays.copy(ctx, buffer, array);
      return array;
    } catch (RuntimeException e) {
      array.close();
      throw e;
    }
  }

  /** Fills a buffer from an array of the same type and shape. */
  public static void copy(Context ctx, NDArray from, DeviceBuffer to) {
    checkAlike(from, to);
    if (from.isEmpty()) {
      return;
    }
    if (isOnSameDevice(from.getManager(), from.getDevice(), to) && !from.isSparse()) {
      TorchArrays.copy(ctx, from, to);
      return;
    }
    hostBytes(to);
    // The scope frees the dense host copy that an engine may make, which the manager would keep.
    try (NDScope temporaries = new NDScope()) {
      ctx.upload(to, from.toByteBuffer(/* tryDirect= */ true));
    }
  }

  /**
   * Fills a dense array from a buffer of the same type and shape: in place if the copy stays on the
   * device, and otherwise as {@link NDArray#set} does.
   */
  public static void copy(Context ctx, DeviceBuffer from, NDArray to) {
    checkAlike(to, from);
    if (to.isSparse()) {
      throw new IllegalArgumentException("cannot copy " + from + " into a sparse NDArray");
    }
    if (isOnSameDevice(to.getManager(), to.getDevice(), from) && !TorchArrays.isBroadcast(to)) {
      TorchArrays.copy(ctx, from, to);
    } else {
      to.set(download(ctx, from, to.getManager()));
    }
  }

  static void checkAlike(NDArray array, DeviceBuffer buffer) {
    long[] shape = array.getShape().getShape();
    DType dtype = dtype(array.getDataType());
    if (dtype != buffer.dtype() || !Arrays.equals(shape, buffer.shape())) {
      throw new IllegalArgumentException(
          "the NDArray is " + dtype + Arrays.toString(shape) + ", but the buffer is " + buffer);
    }
  }

  /** Whether PyTorch can reach the buffer's memory from where the manager's array is. */
  private static boolean isOnSameDevice(NDManager manager, Device device, DeviceBuffer buffer) {
    return TorchInterop.isPyTorch(manager) && device.equals(TorchInterop.placeOf(buffer.device()));
  }

  private static DataType dataType(DeviceBuffer buffer, NDManager manager) {
    DataType type =
        TYPES.keySet().stream()
            .filter(candidate -> dtype(candidate) == buffer.dtype())
            .findAny()
            .orElseThrow(() -> new IllegalArgumentException("DJL has no type for " + buffer));
    if (TorchInterop.isPyTorch(manager) && !LibTorch.has(buffer.dtype())) {
      throw new IllegalArgumentException("DJL's PyTorch engine has no type for " + buffer);
    }
    return type;
  }

  /** Always into new memory, since an engine may adopt it as the array's own. */
  private static ByteBuffer download(Context ctx, DeviceBuffer buffer, NDManager manager) {
    ByteBuffer bytes = manager.allocateDirect(hostBytes(buffer));
    ctx.download(buffer, bytes);
    return bytes;
  }

  private static int hostBytes(DeviceBuffer buffer) {
    if (buffer.sizeBytes() > Integer.MAX_VALUE) {
      throw new IllegalArgumentException(
          buffer
              + " takes 2 GiB or more, which DJL cannot copy through the host at once; copy it in"
              + " slices");
    }
    return (int) buffer.sizeBytes();
  }
}
