package io.ctxpool.bench;

import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.GpuRuntime;
import io.ctxpool.SnapshotTier;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;

/** Checkpoints on tmpfs, where storage is not the limit: stalls, saves, changes and restores. */
final class SaveSuite {
  static final CheckpointOptions WRITE_THROUGH =
      CheckpointOptions.builder().deviceSnapshotLimit(0).pinnedSnapshotLimit(0).build();

  private final Bench bench;
  private final long bytes;
  private final Path folder;
  private final Path directory;
  private final Peer python;
  private double deviceCopy = Double.NaN;
  private double pinnedCopy = Double.NaN;

  /** The stall with the first shape, which is also the one that PyTorch gets. */
  private double firstStall = Double.NaN;

  private SaveSuite(Bench bench, long bytes, Path folder, Peer python) {
    this.bench = bench;
    this.bytes = bytes;
    this.folder = folder;
    this.directory = folder.resolve("checkpoint");
    this.python = python;
  }

  static void run(Bench bench) throws Exception {
    long bytes = Shape.bytes(bench.options);
    Path folder = Folders.inMemory(bench.options, bytes + bytes / 8);
    List<Shape> shapes = Shape.chosen(bench.options);
    System.out.println(Row.figure(bytes / 0x1p30) + " GiB on tmpfs");
    try (Peer python = Peer.python(bench, bench.wants("save", "restore", "torch"), "saves.py")) {
      SaveSuite suite = new SaveSuite(bench, bytes, folder, python);
      try (Peer copies =
          Peer.cuda(bench, bench.wants("stall-device", "stall-pinned"), "memory.cpp")) {
        python.awaitStart();
        suite.deviceCopy = copies.ask("device", bytes, 5).get(0);
        suite.pinnedCopy = copies.ask("pinned", bytes, bench.repeats(2)).get(1);
      }
      for (Shape shape : shapes) {
        bench.attempt("save " + shape, () -> suite.measure(shape));
      }
      bench.row("torch", () -> suite.torch(shapes.get(0)));
    }
  }

  /**
   * Each shape has a new runtime, so that its first figures include what is set up on first use.
   */
  private void measure(Shape shape) throws Exception {
    Peer.Reply safetensors =
        bench.wants("save", "restore")
            ? python.ask("safetensors", folder, sizesFile(shape))
            : Peer.Reply.NONE;
    try (GpuRuntime gpu = GpuRuntime.open();
        Tensors tensors = Tensors.create(gpu, shape, bytes)) {
      bench.row("write-through", () -> writeThrough(gpu, shape));
      bench.row("stall-pinned", () -> pinnedStall(gpu, tensors, shape));
      if (bench.wants("stall-device", "save", "torch", "change", "restore")) {
        saves(gpu, tensors, shape, safetensors.get(0));
      }
      bench.row("change", () -> changes(gpu, tensors, shape));
      bench.row("restore", () -> restores(gpu, tensors, shape, safetensors.get(1)));
    } finally {
      Folders.delete(directory);
    }
  }

  private void writeThrough(GpuRuntime gpu, Shape shape) throws Exception {
    try (HostMemory memory = HostMemory.watch()) {
      double seconds =
          Timing.seconds(
              () ->
                  expect(
                      gpu.checkpoint(directory, WRITE_THROUGH), SnapshotTier.WRITE_THROUGH, bytes));
      HostMemory.row("write-through " + shape + ", extra host memory", memory.peakExtraMib())
          .note(rate(seconds) + " GB/s")
          .print();
    }
  }

  private void pinnedStall(GpuRuntime gpu, Tensors tensors, Shape shape) throws Exception {
    long room = bytes + bytes / 32;
    CheckpointOptions options =
        CheckpointOptions.builder().deviceSnapshotLimit(0).pinnedSnapshotLimit(room).build();
    gpu.reservePinned(room);
    double[] stalls =
        Timing.repeat(
            1 + bench.repeats(1), () -> save(gpu, tensors, options, SnapshotTier.PINNED).stall);
    gpu.reservePinned(0);
    millis("stall-pinned " + shape, stalls).beside("pinned copy", pinnedCopy * 1e3).print();
  }

  private void saves(GpuRuntime gpu, Tensors tensors, Shape shape, double safetensors) {
    double[] stalls = new double[1 + bench.repeats(5)];
    double[] totals = new double[stalls.length];
    for (int i = 0; i < stalls.length; i++) {
      Times times = save(gpu, tensors, CheckpointOptions.builder().build(), SnapshotTier.DEVICE);
      stalls[i] = times.stall;
      totals[i] = times.total;
    }
    if (shape == Shape.chosen(bench.options).get(0)) {
      firstStall = Timing.warmMedian(stalls);
    }
    millis("stall-device " + shape, stalls).beside("device copy", deviceCopy * 1e3).print();
    Row.of("save " + shape, bytes / 1e9 / Timing.warmMedian(totals), "GB/s")
        .note("first " + rate(totals[0]))
        .beside("safetensors", bytes / 1e9 / safetensors)
        .atLeast(20)
        .print();
  }

  /** The seconds until {@code checkpointAsync} returns, and until its future completes. */
  private record Times(double stall, double total) {}

  /** Saves new data, with no older generation to take up room or be deleted meanwhile. */
  private Times save(
      GpuRuntime gpu, Tensors tensors, CheckpointOptions options, SnapshotTier tier) {
    Folders.delete(directory);
    tensors.changeAll();
    long start = System.nanoTime();
    CompletableFuture<CheckpointResult> durable = gpu.checkpointAsync(directory, options);
    double stall = Timing.since(start);
    expect(durable.join(), tier, bytes);
    return new Times(stall, Timing.since(start));
  }

  /** Throws if a checkpoint did something easier than its row says. */
  static void expect(CheckpointResult result, SnapshotTier tier, long bytes) {
    if (result.tier() != tier || result.bytesWritten() != bytes) {
      throw new IllegalStateException("expected " + bytes + " bytes by " + tier + ": " + result);
    }
  }

  private void changes(GpuRuntime gpu, Tensors tensors, Shape shape) {
    double[] seconds = new double[1 + bench.repeats(3)];
    long written = 0;
    for (int i = 0; i < seconds.length; i++) {
      tensors.changePart();
      long start = System.nanoTime();
      written = Math.max(written, gpu.checkpoint(directory).bytesWritten());
      seconds[i] = Timing.since(start);
    }
    String name = "change " + shape + ", " + Row.figure(bytes / 0x1p27) + " MiB in one stretch";
    millis(name, seconds).atMost(60).print();
    Row.of("change " + shape + ", most written", 100.0 * written / bytes, "%").atMost(5).print();
  }

  /** Like Python's load, a restore here makes its buffers. Rolling back over live ones is noted. */
  private void restores(GpuRuntime gpu, Tensors tensors, Shape shape, double safetensors)
      throws Exception {
    double[] seconds = new double[1 + bench.repeats(3)];
    double[] copying = new double[seconds.length];
    for (int i = 0; i < seconds.length; i++) {
      tensors.drop();
      long start = System.nanoTime();
      copying[i] = gpu.restore(directory).copyTime().toNanos() / 1e9;
      seconds[i] = Timing.since(start);
    }
    tensors.verify();
    double rollback = Timing.seconds(() -> gpu.restore(directory));
    Row.of("restore " + shape, bytes / 1e9 / Timing.warmMedian(seconds), "GB/s")
        .note(
            "first %s, copying alone %s, in place %s, verified"
                .formatted(rate(seconds[0]), rate(Timing.warmMedian(copying)), rate(rollback)))
        .beside("safetensors", bytes / 1e9 / safetensors)
        .atLeast(5)
        .print();
  }

  private void torch(Shape shape) throws Exception {
    Peer.Reply stalls = python.ask("async_save", folder, sizesFile(shape));
    Row.of("torch: our stall " + shape, firstStall * 1e3, "ms")
        .note("PyTorch's first " + Row.figure(stalls.get(1) * 1e3))
        .beside("PyTorch async_save, pinned and cached", stalls.get(0) * 1e3)
        .print();
  }

  private Path sizesFile(Shape shape) throws IOException {
    List<String> sizes = Arrays.stream(shape.sizes(bytes)).mapToObj(Long::toString).toList();
    return Files.write(folder.resolve("sizes"), sizes);
  }

  private String rate(double seconds) {
    return Row.figure(bytes / 1e9 / seconds);
  }

  private static Row millis(String name, double[] seconds) {
    return Row.of(name, Timing.warmMedian(seconds) * 1e3, "ms")
        .note("first " + Row.figure(seconds[0] * 1e3));
  }
}
