package io.ctxpool.bench;

import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.GpuRuntime;
import io.ctxpool.SnapshotTier;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;

/** Checkpoints on tmpfs, where storage is not the limit: stalls, saves, changes and restores. */
final class SaveSuite {
  private final Bench bench;
  private final long bytes;
  private final Path folder;
  private final Path directory;
  private final Peer python;
  private Samples deviceCopy = Samples.of();
  private Samples pinnedCopy = Samples.of();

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
    try (Peer python = Peer.python(bench, bench.wants("save", "restore"), "saves.py")) {
      SaveSuite suite = new SaveSuite(bench, bytes, folder, python);
      try (Peer copies =
          Peer.cuda(bench, bench.wants("stall-device", "stall-pinned"), "memory.cpp")) {
        python.awaitStart();
        suite.deviceCopy = copies.ask("device", bytes, 5).get(0);
        suite.pinnedCopy = copies.ask("pinned", bytes, bench.repeats(3)).get(1);
      }
      for (Shape shape : shapes) {
        bench.attempt("save " + shape, () -> suite.measure(shape));
      }
    }
  }

  /**
   * Each shape has a new runtime, so that its first figures include what is set up on first use.
   */
  private void measure(Shape shape) throws Exception {
    // Python is slow, so it gets only the first shape.
    boolean compared = shape == Shape.chosen(bench.options).get(0);
    Peer.Reply safetensors = ask(compared && bench.wants("save", "restore"), "safetensors", shape);
    Peer.Reply torch = ask(compared && bench.wants("save"), "async_save", shape);
    try (GpuRuntime gpu = GpuRuntime.open();
        Tensors tensors = Tensors.create(gpu, shape, bytes)) {
      if (bench.wants("stall-device", "save", "change", "restore")) {
        saves(gpu, tensors, shape, torch, safetensors.get(0));
      }
      bench.row("change", () -> changes(gpu, tensors, shape));
      bench.row("restore", () -> restores(gpu, tensors, shape, safetensors.get(1)));
      bench.row("stall-pinned", () -> pinnedStall(gpu, tensors, shape));
    } finally {
      Folders.delete(directory);
    }
  }

  private Peer.Reply ask(boolean wanted, String baseline, Shape shape) throws Exception {
    List<String> sizes = Arrays.stream(shape.sizes(bytes)).mapToObj(Long::toString).toList();
    return wanted
        ? python.ask(baseline, folder, Files.write(folder.resolve("sizes"), sizes))
        : Peer.Reply.NONE;
  }

  private void pinnedStall(GpuRuntime gpu, Tensors tensors, Shape shape) throws Exception {
    long room = bytes + bytes / 32;
    CheckpointOptions options =
        CheckpointOptions.builder().deviceSnapshotLimit(0).pinnedSnapshotLimit(room).build();
    gpu.reservePinned(room);
    Samples stalls =
        Samples.take(
            1 + bench.repeats(3), () -> save(gpu, tensors, options, SnapshotTier.PINNED).stall);
    gpu.reservePinned(0);
    millis("stall-pinned " + shape, stalls).beside("pinned copy", pinnedCopy.times(1e3)).print();
  }

  private void saves(
      GpuRuntime gpu, Tensors tensors, Shape shape, Peer.Reply torch, Samples safetensors) {
    double[] stalls = new double[1 + bench.repeats(5)];
    double[] totals = new double[stalls.length];
    for (int i = 0; i < stalls.length; i++) {
      Times times = save(gpu, tensors, CheckpointOptions.builder().build(), SnapshotTier.DEVICE);
      stalls[i] = times.stall;
      totals[i] = times.total;
    }
    millis("stall-device " + shape, Samples.of(stalls))
        .beside("device copy", deviceCopy.times(1e3))
        .beside("PyTorch's async_save", torch.get(0).warm().times(1e3))
        .print();
    Row.of("first save " + shape, rate(Samples.of(totals).first()), "GB/s")
        .beside("PyTorch's async_save", rate(torch.get(1).first()))
        .beside("safetensors", rate(safetensors.first()))
        .print();
    Row.of("save " + shape, rate(Samples.of(totals).warm()), "GB/s")
        .beside("PyTorch's async_save", rate(torch.get(1).warm()))
        .beside("safetensors", rate(safetensors.warm()))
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
    double[] seconds = new double[1 + bench.repeats(5)];
    long written = 0;
    for (int i = 0; i < seconds.length; i++) {
      tensors.changePart();
      long start = System.nanoTime();
      written = Math.max(written, gpu.checkpoint(directory).bytesWritten());
      seconds[i] = Timing.since(start);
    }
    String name = "change " + shape + ", " + Row.figure(bytes / 0x1p27) + " MiB in one stretch";
    millis(name, Samples.of(seconds)).print();
    Row.of("change " + shape + ", most written", 100.0 * written / bytes, "%").print();
  }

  /** Like Python's load, a restore here makes its buffers. */
  private void restores(GpuRuntime gpu, Tensors tensors, Shape shape, Samples safetensors)
      throws Exception {
    Timing.Measurement restore =
        () -> {
          tensors.drop();
          return Timing.seconds(() -> gpu.restore(directory));
        };
    Samples seconds = Samples.take(1 + bench.repeats(5), restore);
    tensors.verify();
    Row.of("restore " + shape, rate(seconds.warm()), "GB/s")
        .beside("safetensors", rate(safetensors.warm()))
        .print();
  }

  private Samples rate(Samples seconds) {
    return seconds.per(bytes / 1e9);
  }

  private static Row millis(String name, Samples seconds) {
    return Row.of(name, seconds.warm().times(1e3), "ms")
        .note("first " + seconds.first().times(1e3));
  }
}
