package io.ctxpool;

import org.jspecify.annotations.Nullable;

/** Tasks, splitters, products and peer access in the native library. */
final class NativeCoordinator {
  private NativeCoordinator() {}

  static native int[] poolSizes();

  static native long create(long runtime, long pool, long spawner);

  static native void forget(long coordinator);

  static native int[] batchOrder(String[] texts, int[] counts, int[] priorities);

  static native boolean submit(
      long caller,
      long coordinator,
      long id,
      int priority,
      int device,
      long scope,
      long @Nullable [] after);

  static native void checkMayAwait(long caller, long coordinator, long id);

  static native void arrive(long coordinator);

  static native @Nullable String next(long caller, long coordinator, long[] fields);

  static native @Nullable String end(long coordinator, long token, long[] fields);

  static native void finish(long coordinator, long id, boolean succeeded);

  static native void setLoadBalancing(long coordinator, int code, double[] weights);

  static native void setDistribution(long coordinator, int code, double[] ratios);

  static native double[] deviceStats(long coordinator);

  static native long splitter(long coordinator, int code, double[] ratios);

  static native void forgetSplitter(long splitter);

  static native long[] split(long caller, long splitter, long items, long bytesPerItem);

  static native void record(long splitter, int device, long items, long nanos);

  static native double[] throughputs(long splitter);

  static native int productLength(int a, int b, long aRows, long aCols, long bCols);

  static native void multiplyArrays(
      long caller,
      long coordinator,
      int dtype,
      Object a,
      Object b,
      Object c,
      long aRows,
      long aCols,
      long bCols);

  static native void multiplyPinned(
      long caller,
      long coordinator,
      int dtype,
      long a,
      long b,
      long c,
      long aRows,
      long aCols,
      long bCols);

  static native void multiplyBuffers(long caller, long coordinator, long a, long b, long c);

  static native long peerAccess(long caller, long runtime, int from, int to, boolean ofContext);

  static native void setPeerAccess(long caller, long runtime, int from, int to, boolean enabled);
}
