package io.ctxpool;

/** BLAS, solvers, kernels and interop in the native library. */
final class NativeCompute {
  private NativeCompute() {}

  static native void gemm(
      long caller,
      long pool,
      long token,
      long a,
      long b,
      long c,
      long bias,
      int flags,
      double alpha,
      double beta);

  static native void gemv(
      long caller,
      long pool,
      long token,
      long a,
      long x,
      long y,
      int flags,
      double alpha,
      double beta);

  static native void axpy(long caller, long pool, long token, double alpha, long x, long y);

  static native void scal(long caller, long pool, long token, double alpha, long x);

  static native long dot(long caller, long pool, long token, long x, long y);

  static native long nrm2(long caller, long pool, long token, long x);

  static native void cholesky(long caller, long pool, long token, long a, long l);

  static native void choleskySolve(long caller, long pool, long token, long l, long b, long x);

  static native void lu(long caller, long pool, long token, long a, long lu, long pivots);

  static native void luSolve(
      long caller, long pool, long token, long lu, long pivots, long b, long x);

  static native void solve(long caller, long pool, long token, long a, long b, long x);

  static native void leastSquares(long caller, long pool, long token, long a, long b, long x);

  static native void svd(long caller, long pool, long token, long a, long u, long s, long vt);

  static native void singularValues(long caller, long pool, long token, long a, long s);

  static native void symmetricEigen(
      long caller, long pool, long token, long a, long values, long vectors);

  static native void symmetricEigenvalues(long caller, long pool, long token, long a, long values);

  static native void loadKernel(long caller, long runtime, String name, boolean ptx, String text);

  static native void checkKernel(long runtime, String name);

  static native void launch(
      long caller,
      long pool,
      long token,
      long runtime,
      String name,
      int[] geometry,
      long[] arguments,
      byte[] structures);

  static native void interop(
      long caller, long pool, long token, long[] reads, long[] writes, Interop.Block block);

  static native void startWriting(long caller, long block, long[] buffers);

  static native long cublasHandle(long block);

  static native long cusolverHandle(long block);
}
