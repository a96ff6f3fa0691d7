package io.ctxpool;

/**
 * BLAS on a context. Matrices are row-major, and their shapes come from the buffers.
 *
 * <p>Calls enqueue and return, except those that give a number. An output may not overlap an input.
 */
public final class Blas {
  private static final GemmOptions PLAIN = GemmOptions.builder().build();

  private final Target target;

  Blas(Target target) {
    this.target = target;
  }

  /**
   * Computes {@code c = a·b} in {@code F32}, {@code F64}, {@code F16} or {@code BF16}. Half
   * precision is accumulated in {@code F32}, and {@code c} may be {@code F32} too.
   *
   * <p>Buffers of three dimensions are batches, multiplied pair by pair. A plain matrix serves the
   * whole batch.
   */
  public void gemm(DeviceBuffer a, DeviceBuffer b, DeviceBuffer c) {
    gemm(a, b, c, PLAIN);
  }

  /**
   * Computes {@code c = activation(alpha·a·b + beta·c + bias)}, where either input may be
   * transposed.
   */
  public void gemm(DeviceBuffer a, DeviceBuffer b, DeviceBuffer c, GemmOptions options) {
    target
        .using(a, b, c, options.bias)
        .run(
            caller ->
                NativeCompute.gemm(
                    caller,
                    target.pool(),
                    target.token(),
                    a.handle,
                    b.handle,
                    c.handle,
                    options.bias == null ? 0 : options.bias.handle,
                    options.flags,
                    options.alpha,
                    options.beta));
  }

  /** Computes {@code y = a·x} for vectors {@code x} and {@code y}, in any type that gemm takes. */
  public void gemv(DeviceBuffer a, DeviceBuffer x, DeviceBuffer y) {
    gemv(a, x, y, PLAIN);
  }

  /** Computes {@code y = alpha·a·x + beta·y}, where {@code a} may be transposed. */
  public void gemv(DeviceBuffer a, DeviceBuffer x, DeviceBuffer y, GemmOptions options) {
    if (options.bias != null) {
      throw new IllegalArgumentException("gemv takes no bias; use gemm, with x as one row");
    }
    target
        .using(a, x, y)
        .run(
            caller ->
                NativeCompute.gemv(
                    caller,
                    target.pool(),
                    target.token(),
                    a.handle,
                    x.handle,
                    y.handle,
                    options.flags,
                    options.alpha,
                    options.beta));
  }

  /** Computes {@code y = alpha·x + y} over all the elements of two buffers of one type and size. */
  public void axpy(double alpha, DeviceBuffer x, DeviceBuffer y) {
    target
        .using(x, y)
        .run(
            caller ->
                NativeCompute.axpy(
                    caller, target.pool(), target.token(), alpha, x.handle, y.handle));
  }

  /** Computes {@code x = alpha·x}. An {@code alpha} of 0 gives zeros, whatever {@code x} held. */
  public void scal(double alpha, DeviceBuffer x) {
    target
        .using(x)
        .run(caller -> NativeCompute.scal(caller, target.pool(), target.token(), alpha, x.handle));
  }

  /** The sum of the products of the elements, in {@code F32} or {@code F64}. Waits for it. */
  public double dot(DeviceBuffer x, DeviceBuffer y) {
    return number(
        caller -> NativeCompute.dot(caller, target.pool(), target.token(), x.handle, y.handle));
  }

  /** The Euclidean norm of all the elements, in {@code F32} or {@code F64}. Waits for it. */
  public double nrm2(DeviceBuffer x) {
    return number(caller -> NativeCompute.nrm2(caller, target.pool(), target.token(), x.handle));
  }

  private double number(Calls.LongCall call) {
    return Double.longBitsToDouble(target.calls().get(call));
  }
}
