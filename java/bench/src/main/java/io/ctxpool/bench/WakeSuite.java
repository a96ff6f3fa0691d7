package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.Residency;
import io.ctxpool.Scope;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.LongStream;

/**
 * The time of an acquire that has to wake its scope, when two scopes of random data take turns
 * under a limit of one.
 */
final class WakeSuite {
  private static final long LARGE = Bench.ON_GPU ? 1L << 30 : 64L << 20;
  private static final int THREADS = Math.max(4, Math.min(16, Machine.CORES));

  private final Bench bench;

  private WakeSuite(Bench bench) {
    this.bench = bench;
  }

  static void run(Bench bench) throws Exception {
    WakeSuite suite = new WakeSuite(bench);
    long[] large = LongStream.generate(() -> LARGE / 16).limit(16).toArray();
    try (Peer copies = Peer.cuda(bench, bench.wants("host"), "memory.cpp");
        Peer python = Peer.python(bench, bench.wants("host"), "saves.py");
        Peer disk = Peer.cpp(bench, "disk.cpp")) {
      for (Peer peer : List.of(copies, python, disk)) {
        peer.awaitStart();
      }
      bench.row("host", () -> suite.fromHost(large, copies, python));
      bench.row("host", () -> suite.fromHost(uneven(LARGE / 8, 200), copies, python));
      bench.row("disk", () -> suite.fromDisk(large, disk));
    }
  }

  /** Sizes that differ sevenfold, and add up to {@code bytes}. */
  private static long[] uneven(long bytes, int count) {
    long[] sizes =
        LongStream.range(0, count).map(i -> bytes / count / 4 * (1 + i % 7) / 8 * 8).toArray();
    sizes[0] += bytes - Arrays.stream(sizes).sum();
    return sizes;
  }

  private void fromHost(long[] sizes, Peer copies, Peer python) throws Exception {
    long bytes = Arrays.stream(sizes).sum();
    Path folder = Folders.inMemory(bench.options, 2 * bytes);
    try (GpuRuntime gpu = GpuRuntime.builder().memoryLimit(bytes + bytes / 16).open()) {
      Samples wakes = swaps(gpu, sizes, Residency.HOST, bench.repeats(100));
      Path file = folder.resolve("model.safetensors");
      gpu.scope("0").export(file);
      gpu.scopes().values().forEach(Scope::close);
      Samples loads =
          Samples.take(
              6,
              () -> {
                try (Scope scope = gpu.scope("loaded")) {
                  return Timing.seconds(() -> scope.load(file, 0));
                }
              });
      Path listing =
          Files.write(
              folder.resolve("sizes"), Arrays.stream(sizes).mapToObj(Long::toString).toList());
      Row.of(
              "host wake of %d MiB in %d tensors".formatted(bytes >> 20, sizes.length),
              wakes.times(1e3),
              "ms")
          .beside(
              "one pinned copy", copies.ask("pinned", bytes, bench.repeats(20)).get(0).times(1e3))
          .beside(
              "PyTorch from pinned memory",
              python.ask("from_pinned", folder, listing).get(0).times(1e3))
          .beside("load from tmpfs", loads.warm().times(1e3))
          .print();
    }
  }

  private void fromDisk(long[] sizes, Peer disk) throws Exception {
    Path folder = Folders.onDisk(bench.options, 4 * LARGE);
    try (GpuRuntime gpu =
        GpuRuntime.builder().memoryLimit(LARGE).hostMemoryLimit(LARGE / 2).spillTo(folder).open()) {
      Samples wakes = swaps(gpu, sizes, Residency.DISK, bench.repeats(5));
      Samples direct =
          Samples.take(
              bench.repeats(5),
              () -> {
                Path raw = Files.createDirectories(folder.resolve("raw"));
                double rate =
                    Peer.allowed(bench)
                        ? disk.ask("direct", raw, LARGE, THREADS).get(1).median()
                        : Double.NaN;
                Folders.delete(raw);
                return rate;
              });
      Row.of("disk wake of " + (LARGE >> 20) + " MiB", wakes.per(LARGE / 1e9), "GB/s")
          .beside("O_DIRECT read", direct.times(1e-9))
          .print();
    }
  }

  /**
   * The seconds of each wake, once both scopes have their copies. Every word is checked afterwards.
   */
  private static Samples swaps(GpuRuntime gpu, long[] sizes, Residency from, int count)
      throws Exception {
    try (ContextPool pool = gpu.limitedPool(1, 1)) {
      List<Scope> scopes =
          List.of(gpu.scope("0", Model.EVICTABLE), gpu.scope("1", Model.EVICTABLE));
      scopes.forEach(scope -> visit(pool, scope, sizes, /* check= */ false));
      // The JIT compiles the path of a waiting acquire only after some hundreds.
      int warmUp = from == Residency.HOST && Arrays.stream(sizes).sum() < LARGE ? 500 : 4;
      double[] times = new double[warmUp + count];
      for (int i = 0; i < times.length; i++) {
        Scope next = scopes.get(i % 2);
        if (next.residency() != from) {
          throw new IllegalStateException(next + " is on the " + next.residency());
        }
        times[i] = Timing.seconds(() -> pool.acquire(next).close());
      }
      scopes.forEach(scope -> visit(pool, scope, sizes, /* check= */ true));
      return Samples.of(times).after(warmUp);
    }
  }

  private static void visit(ContextPool pool, Scope scope, long[] sizes, boolean check) {
    SplittableRandom random = new SplittableRandom(scope.name().hashCode());
    try (Lease ctx = pool.acquire(scope)) {
      for (int i = 0; i < sizes.length; i++) {
        long[] words = random.longs(sizes[i] / 8).toArray();
        DeviceBuffer buffer = scope.getOrAllocate("w" + i, 0, DType.I64, words.length);
        if (!check) {
          ctx.upload(buffer, words);
          continue;
        }
        long[] found = new long[words.length];
        ctx.download(buffer, found);
        if (!Arrays.equals(words, found)) {
          throw new IllegalStateException(buffer + " came back wrong");
        }
      }
    }
  }
}
