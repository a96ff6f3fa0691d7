package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.ctxpool.CheckpointOptions;
import io.ctxpool.DType;
import io.ctxpool.GpuRuntime;
import io.ctxpool.LoadOptions;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import org.jspecify.annotations.Nullable;

/** Durable saves to disk and cold restores into new processes, taking turns with O_DIRECT. */
final class DiskSuite {
  /** As many as ctxpool moves data with. */
  private static final int THREADS = Math.max(4, Math.min(16, Machine.CORES));

  private final Bench bench;
  private final long bytes;
  private final Path folder;
  private final Peer disk;

  private DiskSuite(Bench bench, long bytes, Path folder, Peer disk) {
    this.bench = bench;
    this.bytes = bytes;
    this.folder = folder;
    this.disk = disk;
  }

  static void run(Bench bench) throws Exception {
    long bytes = Shape.bytes(bench.options);
    Path folder = Folders.onDisk(bench.options, bytes + bytes / 8);
    System.out.printf(
        "%s GiB on %s, %d threads%n",
        Row.figure(bytes / 0x1p30), Files.getFileStore(folder).type(), THREADS);
    try (Peer disk = Peer.cpp(bench, "disk.cpp");
        GpuRuntime gpu = GpuRuntime.open()) {
      disk.awaitStart();
      DiskSuite suite = new DiskSuite(bench, bytes, folder, disk);
      for (Shape shape : Shape.chosen(bench.options)) {
        try (Tensors tensors = Tensors.create(gpu, shape, bytes)) {
          bench.attempt("disk " + shape, () -> suite.measure(gpu, shape));
        }
      }
      String weights = bench.options.text("weights", "");
      if (!weights.isEmpty()) {
        // Each frame is compressed alone, so the repeats do not help.
        LoadOptions asBf16 = LoadOptions.builder().floatsAs(DType.BF16).build();
        for (int copy = 0; gpu.sizeBytes() < bytes; copy++) {
          gpu.scope("copy " + copy).load(Path.of(weights), 0, asBf16);
        }
        suite.measure(gpu, null);
      }
    }
  }

  /** With no shape, the buffers are trained weights, and are compressed. */
  private void measure(GpuRuntime gpu, @Nullable Shape shape) throws Exception {
    String name = shape == null ? "compressed" : shape.toString();
    CheckpointOptions options = CheckpointOptions.builder().compress(shape == null).build();
    Path directory = folder.resolve(name);
    double size = gpu.sizeBytes() / 1e9;
    double[][] rates = new double[4][bench.repeats(3)];
    double written = 0;
    double cached = 0;
    double memory = 0;
    for (int round = 0; round < rates[0].length; round++) {
      try (Peer restorer = Peer.java(bench, Restorer.class)) {
        restorer.awaitStart();
        long start = System.nanoTime();
        written = gpu.checkpoint(directory, options).bytesWritten() / 1e9;
        rates[0][round] = size / Timing.since(start);
        cached = Math.max(cached, disk.ask("evict", directory).get(0).median());
        Peer.Reply restore =
            shape == null ? restorer.ask(directory) : restorer.ask(directory, shape, bytes);
        rates[1][round] = size / restore.get(0).median();
        memory = Math.max(memory, restore.get(1).median());
      } finally {
        Folders.delete(directory);
      }
      Path files = Files.createDirectories(folder.resolve("raw"));
      Peer.Reply raw =
          Peer.allowed(bench) ? disk.ask("direct", files, bytes, THREADS) : Peer.Reply.NONE;
      Folders.delete(files);
      rates[2][round] = raw.get(0).median() / 1e9;
      rates[3][round] = raw.get(1).median() / 1e9;
    }

    Row.of("disk save " + name, Samples.of(rates[0]), "GB/s")
        .beside("O_DIRECT write", Samples.of(rates[2]))
        .note(Row.figure(written / size) + " of the bytes")
        .print();
    Row.of("disk restore " + name, Samples.of(rates[1]), "GB/s")
        .beside("O_DIRECT read", Samples.of(rates[3]))
        .note("new process, " + Math.round(100 * cached) + "% cached")
        .print();
    HostMemory.row("disk restore " + name + ", extra host memory", memory).print();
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
