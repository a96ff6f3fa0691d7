package io.ctxpool;

import org.jspecify.annotations.Nullable;

/** The handles of the buffers that end with one lease, newest first. */
record Temporaries(long handle, @Nullable Temporaries earlier) {
  /** The newest goes first, so that the same requests get the same addresses next time. */
  void close() {
    int count = 0;
    for (Temporaries each = this; each != null; each = each.earlier) {
      count++;
    }
    long[] handles = new long[count];
    count = 0;
    for (Temporaries each = this; each != null; each = each.earlier) {
      handles[count++] = each.handle;
    }
    NativeBuffer.closeAll(handles);
  }
}
