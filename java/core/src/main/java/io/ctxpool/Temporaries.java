package io.ctxpool;

import java.util.Arrays;

/** The handles of the buffers that end with one lease. */
final class Temporaries {
  private long[] handles = new long[16];
  private int count;
  private boolean isClosed;

  /** Whether it was in time. */
  synchronized boolean add(long handle) {
    if (count == handles.length) {
      handles = Arrays.copyOf(handles, 2 * count);
    }
    handles[count++] = handle;
    return !isClosed;
  }

  /** The last goes first, so that the same requests get the same addresses next time. */
  synchronized void close() {
    isClosed = true;
    while (count > 0) {
      NativeBuffer.forget(handles[--count], true);
    }
  }
}
