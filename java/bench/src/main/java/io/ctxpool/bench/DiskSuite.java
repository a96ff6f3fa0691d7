package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.DType;
import io.ctxpool.GpuRuntime;
import io.ctxpool.LoadOptions;
import io.ctxpool.SnapshotTier;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.jspecify.annotations.Nullable;

/** A durable save to disk and a cold restore into a new process, once each, beside O_DIRECT. */
final class DiskSuite {
  /** As many as ctxpool moves data with. */
  private static final int THREADS = Math.max(4, Math.min(16, Machine.CORES));

  private final Bench bench;
  private final long bytes;
  private final Path folder;
  private final Peer disk;
  private Peer.@Nullable Reply raw;

  private DiskSuite(Bench bench, long bytes, Path folder, Peer disk) {
    this.bench = bench;
    this.bytes = bytes;
    this.folder = folder;
    this.disk = disk;
  }

  static void run(Bench bench) throws Exception {
    long bytes = Shape.bytes(bench.options);
    Path folder = Folders.onDisk(bench.options, bytes + bytes / 8);
    List<Shape> shapes = Shape.chosen(bench.options);
    System.out.printf(
        "%s GiB on %s, %d threads%n",
        Row.figure(bytes / 0x1p30), Files.getFileStore(folder).type(), THREADS);
    List<Peer> restorers = new ArrayList<>();
    try (Peer disk = Peer.cpp(bench, "disk.cpp");
        GpuRuntime gpu = GpuRuntime.open()) {
      String weights = bench.options.text("weights", "");
      while (restorers.size() < shapes.size() + (weights.isEmpty() ? 0 : 1)) {
        restorers.add(Peer.java(bench, Restorer.class));
      }
      var unused = gpu.device(0).freeBytes(); // Opens the device while they start.
      disk.awaitStart();
      for (Peer restorer : restorers) {
        restorer.awaitStart();
      }
      DiskSuite suite = new DiskSuite(bench, bytes, folder, disk);
      for (int i = 0; i < shapes.size(); i++) {
        Shape shape = shapes.get(i);
        try (Peer restorer = restorers.get(i)) {
          bench.attempt("disk " + shape, () -> suite.measure(gpu, shape, restorer));
        }
      }
      if (!weights.isEmpty()) {
        suite.compressed(gpu, Path.of(weights), restorers.get(shapes.size()));
      }
    } finally {
      restorers.forEach(Peer::close);
    }
  }

  private void measure(GpuRuntime gpu, Shape shape, Peer restorer) throws Exception {
    Path directory = folder.resolve(shape.toString());
    double save;
    double cached;
    Peer.Reply restore;
    try {
      try (Tensors tensors = Tensors.create(gpu, shape, bytes)) {
        save =
            Timing.seconds(
                () -> SaveSuite.expect(gpu.checkpoint(directory), SnapshotTier.DEVICE, bytes));
      }
      cached = disk.ask("evict", directory).get(0);
      restore = restorer.ask(directory, shape, bytes);
    } finally {
      Folders.delete(directory);
    }
    Peer.Reply direct = raw();
    Row.of("disk save " + shape, bytes / 1e9 / save, "GB/s")
        .beside("O_DIRECT write", direct.get(0) / 1e9)
        .atLeast(0.9)
        .print();
    Row.of("disk restore " + shape, bytes / 1e9 / restore.get(0), "GB/s")
        .note("new process, " + Row.figure(100 * cached) + "% cached")
        .beside("O_DIRECT read", direct.get(1) / 1e9)
        .atLeast(0.9)
        .print();
    HostMemory.row("disk restore " + shape + ", extra host memory", restore.get(1)).print();
  }

  /** The weights over and over. Each frame is compressed alone, so the repeats do not help. */
  private void compressed(GpuRuntime gpu, Path weights, Peer restorer) throws Exception {
    LoadOptions asBf16 = LoadOptions.builder().floatsAs(DType.BF16).build();
    for (int copy = 0; gpu.sizeBytes() < bytes; copy++) {
      gpu.scope("copy " + copy).load(weights, 0, asBf16);
    }
    Path directory = folder.resolve("compressed");
    long start = System.nanoTime();
    CheckpointResult saved =
        gpu.checkpoint(directory, CheckpointOptions.builder().compress(true).build());
    double save = Timing.since(start);
    double cached = disk.ask("evict", directory).get(0);
    Peer.Reply restore = restorer.ask(directory);
    Folders.delete(directory);
    Row.of("compressed size", (double) saved.bytesWritten() / saved.bytes(), "of the bytes")
        .atMost(0.72)
        .print();
    Row.of("compressed save", saved.bytes() / 1e9 / save, "GB/s")
        .beside("O_DIRECT write", raw().get(0) / 1e9)
        .atLeast(1.25)
        .print();
    Row.of("compressed restore", saved.bytes() / 1e9 / restore.get(0), "GB/s")
        .note("new process, " + Row.figure(100 * cached) + "% cached")
        .beside("O_DIRECT read", raw().get(1) / 1e9)
        .atLeast(1.25)
        .print();
    HostMemory.row("compressed restore, extra host memory", restore.get(1)).print();
  }

  /** Measured after our first save, since a virtual disk's first writes can be its slowest. */
  private Peer.Reply raw() throws Exception {
    if (raw == null) {
      Path files = Files.createDirectories(folder.resolve("raw"));
      raw = Peer.allowed(bench) ? disk.ask("direct", files, bytes, THREADS) : Peer.Reply.NONE;
      Folders.delete(files);
    }
    return raw;
  }

  /** A process that has only opened the device. It restores once, and checks what it can. */
  static final class Restorer {
    private Restorer() {}

    public static void main(String[] args) throws Exception {
      try (GpuRuntime gpu = GpuRuntime.open()) {
        var unused = gpu.device(0).freeBytes();
        System.out.println("ok");
        String[] request =
            new BufferedReader(new InputStreamReader(System.in, UTF_8)).readLine().split("\t", -1);
        double seconds;
        double extra;
        try (HostMemory memory = HostMemory.watch()) {
          seconds = Timing.seconds(() -> gpu.restore(Path.of(request[0])));
          extra = memory.peakExtraMib();
        }
        if (request.length > 1) {
          new Tensors(gpu, Shape.named(request[1]), Long.parseLong(request[2])).verify();
        }
        System.out.println("ok " + seconds + " " + extra);
      } catch (RuntimeException e) {
        System.out.println("error " + e);
      }
    }
  }
}
