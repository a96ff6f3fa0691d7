package io.ctxpool;

/** A GPU, a partition of one, or a host device. It is opened when it is first used. */
public final class Device {
  final GpuRuntime runtime;
  private final int index;
  private final int ordinal;
  private final String name;
  private final long totalBytes;

  Device(GpuRuntime runtime, int index, int ordinal, String name, long totalBytes) {
    this.runtime = runtime;
    this.index = index;
    this.ordinal = ordinal;
    this.name = name;
    this.totalBytes = totalBytes;
  }

  /** Its place among the runtime's devices, from 0. */
  public int index() {
    return index;
  }

  /** CUDA's number for the card. */
  public int ordinal() {
    return ordinal;
  }

  /** Its runtime's back end: never {@link Backend#AUTO}. */
  public Backend backend() {
    return runtime.backend();
  }

  /** The product name. */
  public String name() {
    return name;
  }

  /** The card's memory. */
  public long totalBytes() {
    return totalBytes;
  }

  /** Bytes in live buffers. */
  public long usedBytes() {
    return memoryStats().usedBytes();
  }

  /** What the driver reports free on the card. Opens the device. */
  public long freeBytes() {
    return runtime.calls.get(caller -> NativeRuntime.freeBytes(caller, runtime.handle, index));
  }

  /** The memory figures. Makes no driver call. */
  public MemoryStats memoryStats() {
    return new MemoryStats(NativeRuntime.memoryStats(runtime.handle, index));
  }

  /** A named buffer of zeros in the root scope. It lasts until closed, and is checkpointed. */
  public DeviceBuffer allocate(String name, DType dtype, long... shape) {
    return runtime.allocate(name, index, dtype, shape);
  }

  /** An anonymous buffer of zeros: scratch, reclaimed if not closed and left out of checkpoints. */
  public DeviceBuffer allocate(DType dtype, long... shape) {
    long[] own = shape.clone();
    return new DeviceBuffer(
        this, anonymous(dtype, own, /* zeros= */ true), null, dtype, own, null, 0);
  }

  /** A named buffer in the root scope that holds whatever its memory held before. */
  public DeviceBuffer allocateUninitialized(String name, DType dtype, long... shape) {
    return runtime.allocateUninitialized(name, index, dtype, shape);
  }

  /** An anonymous buffer that holds whatever its memory held before. */
  public DeviceBuffer allocateUninitialized(DType dtype, long... shape) {
    long[] own = shape.clone();
    return new DeviceBuffer(this, uninitialized(dtype, own), null, dtype, own, null, 0);
  }

  /** The handle of a new anonymous buffer. */
  long uninitialized(DType dtype, long[] shape) {
    int rank = shape.length;
    long handle =
        NativeBuffer.reuse(
            Calls.caller(),
            runtime.handle,
            index,
            dtype.code(),
            rank,
            rank > 0 ? shape[0] : 0,
            rank > 1 ? shape[1] : 0,
            rank > 2 ? shape[2] : 0,
            rank > 3 ? shape[3] : 0);
    return handle != 0 ? handle : anonymous(dtype, shape, /* zeros= */ false);
  }

  /**
   * Page-locked host memory, all zeros, that any of the runtime's devices can copy at full speed.
   */
  public PinnedBuffer allocatePinned(long bytes) {
    long handle =
        runtime.calls.get(
            caller -> NativeBuffer.allocatePinned(caller, runtime.handle, index, bytes));
    return new PinnedBuffer(runtime, handle, bytes);
  }

  @Override
  public String toString() {
    return "device " + index + " (" + name + ")";
  }

  private long anonymous(DType dtype, long[] shape, boolean zeros) {
    int code = dtype.code();
    return runtime.calls.get(
        caller -> NativeBuffer.allocate(caller, runtime.handle, index, code, shape, zeros));
  }
}
