package io.ctxpool;

import java.lang.ref.Reference;
import java.util.Arrays;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * A typed, row-major array in device memory, or a view of part of one.
 *
 * <p>A named buffer belongs to its scope until closed. An anonymous one is also reclaimed once it
 * and its views are unreachable, which counts as a leak.
 */
public final class DeviceBuffer implements AutoCloseable {
  private static final Resource.Kind ANONYMOUS =
      new Resource.Kind(handle -> NativeBuffer.forget(handle, true), NativeBuffer::reclaim);
  private static final Resource.Kind NAMED =
      new Resource.Kind(
          handle -> NativeBuffer.forget(handle, true),
          handle -> NativeBuffer.forget(handle, false));
  private static final Resource.Kind VIEW =
      new Resource.Kind(handle -> NativeBuffer.forget(handle, false));

  final long handle;
  private final Device device;
  private final @Nullable String name;
  private final DType dtype;
  private final long[] shape;

  /** The buffer that a view is of, which it keeps reachable. */
  private final @Nullable DeviceBuffer base;

  /** Tells a named buffer from earlier and later ones of its name. 0 for any other. */
  private final long serial;

  /** Null if its lease closes it. */
  private final @Nullable Resource resource;

  DeviceBuffer(
      Device device,
      long handle,
      @Nullable String name,
      DType dtype,
      long[] shape,
      @Nullable DeviceBuffer base,
      long serial) {
    this.device = device;
    this.handle = handle;
    this.name = name;
    this.dtype = dtype;
    this.shape = shape;
    this.base = base;
    this.serial = serial;
    this.resource =
        name == null && base == null
            ? Resource.owning(this, device.runtime, ANONYMOUS, handle, sizeBytes())
            : Resource.of(this, device.runtime, base == null ? NAMED : VIEW, handle);
  }

  private DeviceBuffer(
      Device device, long handle, DType dtype, long[] shape, Resource.@Nullable Kind kind) {
    this.device = device;
    this.handle = handle;
    this.name = null;
    this.dtype = dtype;
    this.shape = shape;
    this.base = null;
    this.serial = 0;
    this.resource = kind == null ? null : Resource.of(this, device.runtime, kind, handle);
  }

  /** An anonymous buffer whose handle a lease gives up. */
  static DeviceBuffer temporary(Device device, long handle, DType dtype, long[] shape) {
    return new DeviceBuffer(device, handle, dtype, shape, null);
  }

  /** One whose memory a recorder gives up. */
  static DeviceBuffer standIn(Device device, long handle, DType dtype, long[] shape) {
    return new DeviceBuffer(device, handle, dtype, shape, VIEW);
  }

  /** A view's base, or else this. */
  DeviceBuffer whole() {
    return Objects.requireNonNullElse(base, this);
  }

  /** Takes over the handle of a named buffer. */
  static DeviceBuffer named(GpuRuntime runtime, long handle) {
    long[] facts = NativeBuffer.describe(handle);
    long[] shape = Arrays.copyOfRange(facts, 3, facts.length);
    Device device = runtime.device((int) facts[0]);
    return new DeviceBuffer(
        device, handle, NativeBuffer.name(handle), DType.of(facts[1]), shape, null, facts[2]);
  }

  /**
   * The full name, scope prefixes included, or null for an anonymous buffer. A view has its base's.
   */
  public @Nullable String name() {
    return name;
  }

  /** The type of the elements. */
  public DType dtype() {
    return dtype;
  }

  /** The length of each dimension. Empty for a scalar. */
  public long[] shape() {
    return shape.clone();
  }

  /** The number of elements. */
  public long elements() {
    long elements = 1;
    for (long length : shape) {
      elements *= length;
    }
    return elements;
  }

  /** The size in bytes. */
  public long sizeBytes() {
    return elements() * dtype.sizeBytes();
  }

  /** The device that holds it. */
  public Device device() {
    return device;
  }

  /**
   * The device pointer, for other CUDA libraries. Use it only inside a lease or an interop block,
   * and keep this buffer reachable meanwhile. If its scope is evictable, the lease must name that
   * scope, or the block declare this buffer.
   */
  public long address() {
    return device.runtime.calls.get(caller -> NativeBuffer.address(caller, handle));
  }

  /**
   * As {@link #address}, for a library that keeps the pointer, such as in a tensor: the memory
   * stays allocated until the result is closed.
   *
   * <p>It promises that work through the pointer is declared by an interop block, or has finished
   * when its lease closes. So the scope's checkpoints and evictions need not wait for the whole
   * device.
   */
  public RetainedMemory retain() {
    return retain(/* forInterop= */ false);
  }

  /**
   * As {@link #retain}, with the promise that an interop block declares every write. So work goes
   * on while a checkpoint copies the buffer. One that finds the promise broken is taken again, or
   * fails if it was asynchronous, and the scope's later ones hold work until they have their copy.
   */
  public RetainedMemory retainForInterop() {
    return retain(/* forInterop= */ true);
  }

  private RetainedMemory retain(boolean forInterop) {
    return new RetainedMemory(
        device.runtime.calls.get(caller -> NativeBuffer.retain(caller, handle, forInterop)));
  }

  /** A view of {@code rows} entries of the first dimension. It need not be closed. */
  public DeviceBuffer slice(long fromRow, long rows) {
    long view = NativeBuffer.slice(handle, fromRow, rows);
    long[] sliced = shape.clone();
    sliced[0] = rows;
    return view(view, sliced);
  }

  /** A view of the same elements with another shape. It need not be closed. */
  public DeviceBuffer reshape(long... shape) {
    long[] reshaped = shape.clone();
    return view(NativeBuffer.reshape(handle, reshaped), reshaped);
  }

  /** Whether it, its base, its scope or its runtime has been closed. */
  public boolean isClosed() {
    try {
      return !NativeBuffer.isOpen(handle);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /**
   * Frees the memory, once the work already enqueued on it has finished, and gives up the name. Its
   * views are closed with it; closing a view ends only that view. Never waits, except that a named
   * buffer waits for a {@linkplain Scope#checkpointOnShutdown final checkpoint} that is due.
   */
  @Override
  public void close() {
    try {
      if (name != null && base == null) {
        device.runtime.finals.beforeClose();
      }
      if (resource != null) {
        resource.close();
      } else {
        NativeBuffer.forget(handle, true);
      }
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /** Two look-ups of one named buffer are equal. Any other buffer or view equals only itself. */
  @Override
  public boolean equals(@Nullable Object other) {
    return other instanceof DeviceBuffer buffer
        && (serial == 0 ? buffer.handle == handle : buffer.serial == serial);
  }

  @Override
  public int hashCode() {
    return Long.hashCode(serial == 0 ? handle : serial);
  }

  @Override
  public String toString() {
    return (name == null ? "" : "\"" + Errors.fitToLog(name) + "\" ")
        + dtype
        + Arrays.toString(shape)
        + " on device "
        + device.index();
  }

  private DeviceBuffer view(long view, long[] viewShape) {
    try {
      return new DeviceBuffer(device, view, name, dtype, viewShape, whole(), 0);
    } finally {
      Reference.reachabilityFence(this);
    }
  }
}
