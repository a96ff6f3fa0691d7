package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.ControlServer;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Queue;
import java.util.SplittableRandom;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.stream.Stream;

/** HealthCheck's latency during a save, and {@code ctxpool verify} against reading the files. */
final class ControlSuite {
  private static final int BUFFER_BYTES = 32 << 20;

  /** As many as {@code verify} uses. */
  private static final int THREADS = Math.max(4, Math.min(16, Machine.CORES));

  private ControlSuite() {}

  static void run(Bench bench) throws Exception {
    double gib = bench.options.number("gib", Bench.ON_GPU ? 8 : 0.25);
    long buffers = (long) Math.ceil(gib * 0x1p30 / BUFFER_BYTES);
    Path root = Folders.inMemory(bench.options, buffers * BUFFER_BYTES + (64 << 20));
    String size = Row.figure(buffers * BUFFER_BYTES / 0x1p30) + " GiB";
    try (Peer probe = Peer.python(bench, bench.wants("health"), "health_probe.py");
        GpuRuntime gpu = GpuRuntime.open();
        ControlServer server = gpu.serve("127.0.0.1:0", root)) {
      fill(gpu, buffers);
      probe.awaitStart();
      bench.row("health", () -> health(bench, probe, server.address(), root, size));
      bench.row(
          "verify",
          () -> {
            Path generation = gpu.checkpoint(root.resolve("verify")).path();
            verify(bench, root.resolve("verify"), generation, size);
          });
    }
  }

  private static void fill(GpuRuntime gpu, long buffers) {
    byte[] noise = new byte[BUFFER_BYTES];
    new SplittableRandom(1).nextBytes(noise);
    try (ContextPool pool = gpu.limitedPool(1, 1);
        Lease ctx = pool.acquire(0);
        DeviceBuffer source = gpu.device(0).allocate(DType.U8, BUFFER_BYTES)) {
      ctx.upload(source, noise);
      for (long i = 0; i < buffers; i++) {
        ctx.copy(source, gpu.allocateUninitialized("buffer-" + i, 0, DType.U8, BUFFER_BYTES));
      }
      ctx.synchronize();
    }
  }

  /** Each save is asked for through the same server, and writes everything afresh. */
  private static void health(Bench bench, Peer probe, String address, Path root, String size)
      throws Exception {
    Samples idle = probed(probe, address, () -> Thread.sleep(500));
    Samples saving = Samples.of();
    for (int i = 0; i < bench.repeats(3); i++) {
      try {
        saving =
            saving.and(
                probed(probe, address, () -> ctxpool("checkpoint", "-a", address, "health")));
      } finally {
        Folders.delete(root.resolve("health"));
      }
    }
    Row.of("health, from grpcio while saving " + size, saving, "ms").beside("idle", idle).print();
  }

  private static Samples probed(Peer probe, String address, Timing.Work work) throws Exception {
    probe.ask("start", address);
    Peer.Reply reply;
    try {
      work.run();
    } finally {
      reply = probe.ask("stop"); // Or it would go on calling through the next row.
    }
    return reply.get(0);
  }

  /** The command's time includes its start. The baseline gets the better of two sizes of read. */
  private static void verify(Bench bench, Path directory, Path generation, String size)
      throws Exception {
    List<Path> files;
    try (Stream<Path> listed = Files.list(generation)) {
      files = listed.toList();
    }
    double gigabytes = files.stream().mapToLong(file -> file.toFile().length()).sum() / 1e9;
    int rounds = bench.repeats(5) + 1;
    double[] ours = new double[rounds];
    double[] theirs = new double[rounds];
    for (int i = 0; i < rounds; i++) {
      ours[i] = gigabytes / Timing.seconds(() -> ctxpool("verify", directory.toString()));
      theirs[i] = Math.max(readRate(files, 256 << 10), readRate(files, 4 << 20));
    }
    Row.of("verify " + size + " on tmpfs", Samples.of(ours).warm(), "GB/s")
        .beside("reading with " + THREADS + " threads", Samples.of(theirs).warm())
        .print();
  }

  /** In GB/s. */
  private static double readRate(List<Path> files, int readBytes) throws Exception {
    Queue<Path> unread = new ConcurrentLinkedQueue<>(files);
    Callable<Long> reader = () -> readAll(unread, ByteBuffer.allocateDirect(readBytes));
    ExecutorService threads = Executors.newFixedThreadPool(THREADS);
    try {
      long start = System.nanoTime();
      long bytes = 0;
      for (Future<Long> share : threads.invokeAll(Collections.nCopies(THREADS, reader))) {
        bytes += share.get();
      }
      return bytes / 1e9 / Timing.since(start);
    } finally {
      threads.shutdown();
    }
  }

  private static long readAll(Queue<Path> unread, ByteBuffer into) throws IOException {
    long bytes = 0;
    for (Path file = unread.poll(); file != null; file = unread.poll()) {
      try (FileChannel channel = FileChannel.open(file)) {
        while (channel.read(into.clear()) >= 0) {
          bytes += into.position();
        }
      }
    }
    return bytes;
  }

  /** Runs the command that was built beside the native library, or else the one on the PATH. */
  private static void ctxpool(String... arguments) throws IOException, InterruptedException {
    String program =
        Stream.of(System.getProperty("java.library.path", "").split(File.pathSeparator, -1))
            .map(folder -> Path.of(folder, "ctxpool").toAbsolutePath())
            .filter(Files::isRegularFile)
            .map(Path::toString)
            .findFirst()
            .orElse("ctxpool");
    Machine.output(Stream.concat(Stream.of(program), Stream.of(arguments)).toList());
  }
}
