package io.ctxpool;

import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/**
 * A kernel with its grid and its arguments. It can be launched any number of times.
 *
 * <p>The number, size and kind of the arguments are checked at the launch. What the kernel does
 * with them is not: an access out of bounds corrupts other buffers or poisons the device.
 */
public final class Launch {
  /** Keeps the buffers from being reclaimed. */
  final List<DeviceBuffer> buffers;

  private final Kernel kernel;
  private final int[] geometry;
  private final long[] arguments;
  private final byte[] structures;

  private Launch(Builder builder) {
    buffers = List.copyOf(builder.buffers);
    kernel = builder.kernel;
    geometry = builder.geometry.clone();
    arguments = builder.arguments.stream().mapToLong(Long::longValue).toArray();
    structures = builder.structures.toByteArray();
  }

  /** Starts from one block of one thread, and no arguments. Add those in the kernel's order. */
  public static Builder builder(Kernel kernel) {
    return new Builder(Objects.requireNonNull(kernel, "kernel"));
  }

  void runOn(Target target) {
    target
        .calls()
        .run(
            caller ->
                NativeCompute.launch(
                    caller,
                    target.pool(),
                    target.token(),
                    kernel.runtime.handle,
                    kernel.name(),
                    geometry,
                    arguments,
                    structures));
  }

  /** Builds a {@link Launch}. */
  public static final class Builder {
    private final Kernel kernel;

    /** The grid, the block, and the bytes of shared memory. */
    private final int[] geometry = {1, 1, 1, 1, 1, 1, 0};

    /** A letter for each one's kind, then its value. */
    private final List<Long> arguments = new ArrayList<>();

    private final List<DeviceBuffer> buffers = new ArrayList<>();
    private final ByteArrayOutputStream structures = new ByteArrayOutputStream();

    private Builder(Kernel kernel) {
      this.kernel = kernel;
    }

    /** The number of blocks. With none, the launch does nothing. */
    public Builder grid(int x) {
      return grid(x, 1, 1);
    }

    /** The number of blocks in each dimension. */
    public Builder grid(int x, int y, int z) {
      return sizes(0, x, y, z);
    }

    /** The number of threads in a block. */
    public Builder block(int x) {
      return block(x, 1, 1);
    }

    /** The number of threads in each dimension of a block. */
    public Builder block(int x, int y, int z) {
      return sizes(3, x, y, z);
    }

    /** Each block's dynamic shared memory. */
    public Builder sharedBytes(int bytes) {
      return sizes(6, bytes);
    }

    /** Adds a pointer to a buffer that the kernel only reads. */
    public Builder reads(DeviceBuffer buffer) {
      return add('r', buffer);
    }

    /** Adds a pointer to a buffer that the kernel writes, and may read too. */
    public Builder writes(DeviceBuffer buffer) {
      return add('w', buffer);
    }

    /** Adds an 8-bit integer or a {@code bool}. */
    public Builder value(byte value) {
      return add('B', value);
    }

    /** Adds a 16-bit integer, or the bits of a half-precision number. */
    public Builder value(short value) {
      return add('S', value);
    }

    /** Adds a 32-bit integer. */
    public Builder value(int value) {
      return add('I', value);
    }

    /** Adds a 64-bit integer, or a pointer whose uses need no ordering. */
    public Builder value(long value) {
      return add('J', value);
    }

    /** Adds a {@code float}. */
    public Builder value(float value) {
      return add('F', Float.floatToRawIntBits(value));
    }

    /** Adds a {@code double}. */
    public Builder value(double value) {
      return add('D', Double.doubleToRawLongBits(value));
    }

    /** Adds a structure, passed by value and little-endian. */
    public Builder bytes(byte[] structure) {
      structures.writeBytes(structure);
      return add('s', structure.length);
    }

    /** The launch, which never changes. */
    public Launch build() {
      return new Launch(this);
    }

    private Builder sizes(int at, int... sizes) {
      System.arraycopy(sizes, 0, geometry, at, sizes.length);
      return this;
    }

    private Builder add(char kind, DeviceBuffer buffer) {
      buffers.add(Objects.requireNonNull(buffer, "buffer"));
      return add(kind, buffer.handle);
    }

    private Builder add(char kind, long value) {
      arguments.add((long) kind);
      arguments.add(value);
      return this;
    }
  }
}
