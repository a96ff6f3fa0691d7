// What the manual's examples take as given. See scripts/doc_examples.py.

import io.ctxpool.*;
import java.nio.file.*;
import java.time.*;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;

abstract class Given {
  GpuRuntime gpu;
  Scope scope;
  Device device;
  ContextPool pool;
  Context ctx;
  Coordinator coordinator;
  DeviceBuffer x, y, w, bias, gram, l, rhs, weights, bufferA, bufferB, bufferC;
  PinnedBuffer pinnedA, pinnedB, pinnedC;
  Launch left, right, reduce;
  Checkpointable trainer;
  Path dir;
  float[] a, b, batch;
  int n, aRows, aCols, bCols;
  long rows, bytesPerRow;
  Library myLibrary;

  interface Library {
    void run(long stream, long handle, long x, long y);
  }

  abstract void process(Context ctx, long start, long count);
}
