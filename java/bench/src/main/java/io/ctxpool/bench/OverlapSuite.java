package io.ctxpool.bench;

import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.SnapshotTier;
import java.nio.file.Path;
import java.util.concurrent.CompletableFuture;

/** What training loses to a checkpoint. A step is some products, and then a write of everything. */
final class OverlapSuite {
  private static final int SIZE = Bench.ON_GPU ? 8192 : 512;
  private static final int PRODUCTS = 10;

  private final GpuRuntime gpu;
  private final Tensors tensors;
  private final ContextPool pool;
  private final DeviceBuffer in;
  private final DeviceBuffer out;
  private final Path directory;
  private final int rounds;

  private OverlapSuite(GpuRuntime gpu, Tensors tensors, Path directory, int rounds) {
    this.gpu = gpu;
    this.tensors = tensors;
    this.pool = tensors.pool;
    this.in = gpu.device(0).allocate(DType.F32, SIZE, SIZE);
    this.out = gpu.device(0).allocate(DType.F32, SIZE, SIZE);
    this.directory = directory;
    this.rounds = rounds;
    pool.acquire().step(ctx -> ctx.upload(in, RandomValues.floats(SIZE * SIZE)));
  }

  static void run(Bench bench) throws Exception {
    long bytes = Shape.bytes(bench.options);
    Path directory = Folders.inMemory(bench.options, bytes + bytes / 8).resolve("checkpoint");
    int rounds = bench.repeats(7);
    Peer.Reply bare;
    try (Peer peer = Peer.cuda(bench, /* needed= */ true, "overlap.cpp", "-lcublas")) {
      bare = peer.ask("lost", bytes, SIZE, PRODUCTS, rounds);
    }
    try (GpuRuntime gpu = GpuRuntime.open();
        Tensors tensors = Tensors.create(gpu, Shape.EQUAL, bytes)) {
      OverlapSuite suite = new OverlapSuite(gpu, tensors, directory, rounds);
      Samples fingerprints = suite.fingerprints();
      suite
          .lost("room on the device", CheckpointOptions.builder().build(), SnapshotTier.DEVICE)
          .note("the cut of an unchanged scope takes " + fingerprints.times(1e3))
          .beside("bare CUDA, which takes no fingerprints", bare.get(0).times(1e3))
          .print();
      gpu.reservePinned(bytes + bytes / 32);
      CheckpointOptions noRoom = CheckpointOptions.builder().deviceSnapshotLimit(0).build();
      suite
          .lost("no room", noRoom, SnapshotTier.PINNED)
          .beside("bare CUDA", bare.get(1).times(1e3))
          .print();
    }
  }

  /** Nearly all of the cut of an unchanged scope is its fingerprints. */
  private Samples fingerprints() throws Exception {
    gpu.checkpoint(directory);
    return Samples.take(1 + rounds, () -> gpu.checkpoint(directory).stall().toNanos() / 1e9).warm();
  }

  /** Counts every step until the checkpoint is durable, since its writing could slow those too. */
  private Row lost(String name, CheckpointOptions options, SnapshotTier tier) throws Exception {
    double[] lost = new double[1 + rounds];
    double[] calls = new double[lost.length];
    double[] first = new double[lost.length];
    double plain = 0;
    for (int round = 0; round < lost.length; round++) {
      Folders.delete(directory);
      step();
      plain = Timing.seconds(this::step);
      long start = System.nanoTime();
      CompletableFuture<CheckpointResult> durable = gpu.checkpointAsync(directory, options);
      calls[round] = Timing.since(start);
      step();
      first[round] = Timing.since(start) - plain;
      int steps = 1;
      for (; !durable.isDone(); steps++) {
        step();
      }
      lost[round] = Timing.since(start) - steps * plain;
      SaveSuite.expect(durable.join(), tier, tensors.bytes);
    }
    return Row.of("lost to a checkpoint, " + name, Samples.of(lost).warm().times(1e3), "ms")
        .note(
            "by the next step of %s: %s; in the call: %s"
                .formatted(
                    Row.figure(plain * 1e3),
                    Samples.of(first).warm().times(1e3),
                    Samples.of(calls).warm().times(1e3)));
  }

  private void step() {
    try (Lease ctx = pool.acquire()) {
      for (int i = 0; i < PRODUCTS; i++) {
        ctx.blas().gemm(in, in, out);
      }
      tensors.changeAll();
    }
  }
}
