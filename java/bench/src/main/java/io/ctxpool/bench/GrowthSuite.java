package io.ctxpool.bench;

import io.ctxpool.CheckpointOptions;
import io.ctxpool.GpuRuntime;
import io.ctxpool.SnapshotTier;
import java.nio.file.Path;

/** A write-through save and a restore on tmpfs, at half the usual size and at five times it. */
final class GrowthSuite {
  private static final double[] SCALES = {0.5, 5};

  private static final CheckpointOptions WRITE_THROUGH =
      CheckpointOptions.builder().deviceSnapshotLimit(0).pinnedSnapshotLimit(0).build();

  private GrowthSuite() {}

  static void run(Bench bench) throws Exception {
    try (GpuRuntime gpu = GpuRuntime.open()) {
      // The compiler that makes the data takes host memory too, before the watch starts.
      Tensors.create(gpu, Shape.SINGLE, 1 << 20).close();
      try (HostMemory memory = HostMemory.watch()) {
        for (double scale : SCALES) {
          long bytes = (long) (Shape.bytes(bench.options) * scale);
          String name = "growth, " + Row.figure(bytes / 0x1p30) + " GiB";
          bench.attempt(name, () -> measure(bench, gpu, name, bytes));
        }
        HostMemory.row("growth, extra host memory at any size", memory.peakExtraMib()).print();
      }
    }
  }

  private static void measure(Bench bench, GpuRuntime gpu, String name, long bytes)
      throws Exception {
    double[] saves = new double[bench.repeats(3)];
    double[] restores = new double[saves.length];
    try (Tensors tensors = Tensors.create(gpu, Shape.EQUAL, bytes)) {
      for (int i = 0; i < saves.length; i++) {
        Path directory = Folders.inMemory(bench.options, bytes + bytes / 64);
        try {
          long start = System.nanoTime();
          SaveSuite.expect(
              gpu.checkpoint(directory, WRITE_THROUGH), SnapshotTier.WRITE_THROUGH, bytes);
          saves[i] = Timing.since(start);
          tensors.drop();
          restores[i] = Timing.seconds(() -> gpu.restore(directory));
          tensors.verify();
        } finally {
          Folders.delete(directory);
        }
      }
    }
    Row.of(name + ", save", Samples.of(saves).per(bytes / 1e9), "GB/s").print();
    Row.of(name + ", restore", Samples.of(restores).per(bytes / 1e9), "GB/s").print();
  }
}
