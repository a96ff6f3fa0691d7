package io.ctxpool.spark;

import org.jspecify.annotations.Nullable;

/** Small objects in a bucket, through ctxpool's native library, which the runtime has loaded. */
final class NativeRecords {
  private NativeRecords() {}

  static native String[] names(String folder);

  static native @Nullable String read(String folder, String name);

  static native boolean create(String folder, String name, String text);

  static native void delete(String folder, String name);
}
