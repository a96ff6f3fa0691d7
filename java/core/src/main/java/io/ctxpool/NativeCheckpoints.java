package io.ctxpool;

import java.nio.file.FileSystems;
import java.nio.file.Path;
import org.jspecify.annotations.Nullable;

/** Checkpoints in the native library. A {@code caller} is the thread that an operation acts for. */
final class NativeCheckpoints {
  private NativeCheckpoints() {}

  /** A path as the native library takes it. */
  static String path(Path path) {
    if (!path.getFileSystem().equals(FileSystems.getDefault())) {
      throw new IllegalArgumentException(path.toUri() + " is not on the default file system");
    }
    if (path.toString().isEmpty()) {
      throw new IllegalArgumentException("the path is empty; the working directory is \".\"");
    }
    return path.toAbsolutePath().toString();
  }

  static native String[] checkpoint(
      long caller,
      Operation operation,
      long scope,
      String directory,
      long[] numbers,
      @Nullable Callbacks progress);

  static native long checkpointAsync(
      long caller,
      Operation operation,
      long scope,
      String directory,
      long[] numbers,
      @Nullable Callbacks progress);

  static native String[] awaitCheckpoint(long pending);

  static native long checkpointEvery(
      long caller,
      long scope,
      String directory,
      long periodNanos,
      long[] numbers,
      @Nullable Callbacks progress);

  static native String @Nullable [] latest(long periodic);

  static native void stop(long caller, long periodic);

  static native void forgetPeriodic(long periodic);

  static native long armFinal(
      long caller,
      long scope,
      String directory,
      long limitNanos,
      long[] numbers,
      @Nullable Callbacks progress);

  static native void forgetFinal(long armed, boolean disarm);

  static native String[] terminate(long caller, long runtime);

  static native String @Nullable [] restore(
      long caller,
      Operation operation,
      long scope,
      String directory,
      long[] numbers,
      @Nullable Callbacks progress,
      boolean required);

  static native void register(long caller, long scope, String name, Callbacks state);

  static native boolean isTorn(long scope);

  static native void markTorn(long scope);

  static native void markWhole(long scope);

  static native String[] awaitWrites(long runtime);

  static native boolean unregister(long scope, String name);

  static native long[] load(
      long caller,
      Operation operation,
      long scope,
      String path,
      int device,
      String[] tensors,
      long[] numbers,
      @Nullable Callbacks progress);

  static native void export(
      long caller,
      Operation operation,
      long scope,
      String file,
      long[] numbers,
      @Nullable Callbacks progress);

  static native void suspend(
      long caller,
      Operation operation,
      long runtime,
      boolean full,
      long timeoutNanos,
      boolean onDemand);

  static native void resume(long caller, long runtime);

  static native long[] stats(long runtime);

  static native int suspendLevel(long runtime);

  static native void reservePinned(long caller, long runtime, long bytes);

  static native String[] generations(String directory);

  static native void keep(String directory, long generation, boolean kept);

  static native void verify(String directory, long generation);
}
