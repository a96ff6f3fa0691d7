package io.ctxpool.bench;

import static io.ctxpool.bench.Bench.ON_GPU;

import io.ctxpool.Coordinator;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Distribution;
import io.ctxpool.GpuRuntime;
import io.ctxpool.PinnedBuffer;
import io.ctxpool.Task;
import io.ctxpool.TaskFuture;
import java.nio.FloatBuffer;
import java.util.List;
import java.util.SplittableRandom;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import org.jspecify.annotations.Nullable;

/** The coordinator: a product beside cuBLAS and cuBLASXt, unequal partitions, and tasks. */
final class DevicesSuite {
  private static final int SIZE = ON_GPU ? 16384 : 256;
  private static final int TASKS = ON_GPU ? 100_000 : 4000;
  private static final int LEARNING_ROUNDS = 4;

  private final int repeats;

  private DevicesSuite(Bench bench) {
    this.repeats = bench.repeats(3);
  }

  static void product(Bench bench) {
    bench.row(
        "product",
        () -> {
          try (Peer peer =
                  Peer.cuda(bench, /* needed= */ true, "product.cpp", ComputeSuite.cublasFlags());
              GpuRuntime gpu = GpuRuntime.builder().devices(0).open()) {
            var unused = gpu.device(0).freeBytes(); // Opens the device while the peer compiles.
            peer.awaitStart();
            new DevicesSuite(bench).besideCublas(gpu, peer);
          }
        });
  }

  static void partitions(Bench bench) {
    bench.row("partitions", new DevicesSuite(bench)::onPartitions);
  }

  static void tasks(Bench bench) {
    DevicesSuite suite = new DevicesSuite(bench);
    try (GpuRuntime gpu = GpuRuntime.builder().devices(0).open()) {
      bench.row("tasks in a chain", () -> suite.emptyTasks(gpu, 1));
      bench.row("tasks in layers", () -> suite.emptyTasks(gpu, 64));
      bench.row("tasks with work", () -> suite.smallTasks(gpu));
    }
    bench.row("simulated", SimulatedDevices::run);
  }

  private void besideCublas(GpuRuntime gpu, Peer peer) throws Exception {
    Samples ours;
    try (Operands operands = new Operands(gpu)) {
      ours = operands.time(repeats + 1).warm();
    }
    Samples resident = peer.ask("resident", SIZE, repeats).get(0);
    Samples xt = Samples.of();
    for (int tile = SIZE / 8; tile <= SIZE; tile *= 2) {
      xt = quicker(xt, peer.ask("xt", SIZE, repeats, tile).get(0));
    }
    Row.of("product " + SIZE + "^3 F32 from pinned memory", teraflops(ours), "TFLOP/s")
        .beside("cuBLASXt at its best tile", teraflops(xt))
        .beside("resident cuBLAS", teraflops(resident))
        .print();
  }

  private void onPartitions() throws Exception {
    try (GpuRuntime gpu = GpuRuntime.builder().devices(0).partitions(32, 100).open();
        Operands operands = new Operands(gpu)) {
      Coordinator coordinator = gpu.coordinator();
      coordinator.setDistribution(Distribution.equal());
      Samples equal = operands.time(repeats + 1).warm();
      coordinator.setDistribution(Distribution.adaptive());
      Samples adaptive = operands.time(LEARNING_ROUNDS + repeats).after(LEARNING_ROUNDS);
      Samples manual = Samples.of();
      for (int percent = 20; percent <= 27; percent++) {
        coordinator.setDistribution(Distribution.manual(percent, 100 - percent));
        manual = quicker(manual, operands.time(repeats));
      }
      String name = ON_GPU ? "partitions of 32 and 100 SMs" : "partitions (the host's are equal)";
      Row.of(name + ", Adaptive from round 5", teraflops(adaptive), "TFLOP/s")
          .beside("the best Manual", teraflops(manual))
          .beside("Equal", teraflops(equal))
          .print();
    }
  }

  /** One that failed has no samples, and loses. */
  private static Samples quicker(Samples one, Samples other) {
    return one.count() == 0 || other.median() < one.median() ? other : one;
  }

  private static Samples teraflops(Samples seconds) {
    return seconds.per(2e-12 * SIZE * SIZE * SIZE);
  }

  private void emptyTasks(GpuRuntime gpu, int width) throws Exception {
    Task<@Nullable Void> empty = Task.running(ctx -> {});
    Samples whole = microseconds(TASKS, () -> graph(gpu, empty, TASKS, width));
    Samples quarter = microseconds(TASKS / 4, () -> graph(gpu, empty, TASKS / 4, width));
    Row.of("tasks, " + TASKS + " empty in layers of " + width, whole, "us each")
        .beside("a quarter as many", quarter)
        .beside("CompletableFuture", microseconds(TASKS, () -> plainGraph(TASKS, width)))
        .print();
  }

  private void smallTasks(GpuRuntime gpu) throws Exception {
    try (DeviceBuffer buffer = gpu.device(0).allocate(DType.F32, 64)) {
      Task<@Nullable Void> small = Task.running(ctx -> ctx.zero(buffer));
      Samples each = microseconds(TASKS / 20, () -> graph(gpu, small, TASKS / 20, 1));
      Row.of("tasks, a chain that each zero a buffer and wait for it", each, "us each").print();
    }
  }

  private Samples microseconds(int count, Timing.Work work) throws Exception {
    return Samples.seconds(repeats + 1, work).warm().times(1e6 / count);
  }

  /** Submits tasks that each follow two of the layer before, and waits for them all. */
  private static void graph(GpuRuntime gpu, Task<@Nullable Void> task, int count, int width) {
    Coordinator coordinator = gpu.coordinator();
    TaskFuture<?>[] futures = new TaskFuture<?>[count];
    for (int at = 0; at < count; at++) {
      futures[at] =
          coordinator.submitTask(
              at <= width ? task : task.after(futures[at - width], futures[at - width - 1]));
    }
    joinAll(futures);
  }

  /** The same graph on the JDK's thread pool, which has no leases or devices to look after. */
  private static void plainGraph(int count, int width) {
    ExecutorService threads = Executors.newFixedThreadPool(4);
    CompletableFuture<?>[] futures = new CompletableFuture<?>[count];
    for (int at = 0; at < count; at++) {
      futures[at] =
          at <= width
              ? CompletableFuture.runAsync(() -> {}, threads)
              : futures[at - width].runAfterBothAsync(futures[at - width - 1], () -> {}, threads);
    }
    joinAll(futures);
    threads.shutdown();
  }

  private static void joinAll(CompletableFuture<?>[] futures) {
    for (int at = futures.length - 1; at >= 0; at--) {
      futures[at].join();
    }
  }

  /** Random square matrices in pinned memory. */
  private static final class Operands implements AutoCloseable {
    private final Coordinator coordinator;
    private final PinnedBuffer a;
    private final PinnedBuffer b;
    private final PinnedBuffer c;
    private final SplittableRandom random = new SplittableRandom(1);

    Operands(GpuRuntime gpu) {
      coordinator = gpu.coordinator();
      a = gpu.device(0).allocatePinned(4L * SIZE * SIZE);
      b = gpu.device(0).allocatePinned(4L * SIZE * SIZE);
      c = gpu.device(0).allocatePinned(4L * SIZE * SIZE);
      float[] values = new float[64 * SIZE];
      for (int at = 0; at < values.length; at++) {
        values[at] = (float) random.nextDouble(-1, 1);
      }
      for (FloatBuffer matrix : List.of(floats(a), floats(b))) {
        while (matrix.hasRemaining()) {
          matrix.put(values, random.nextInt(values.length - SIZE), SIZE);
        }
      }
    }

    private static FloatBuffer floats(PinnedBuffer buffer) {
      return buffer.asByteBuffer().asFloatBuffer();
    }

    /** The seconds of each of some products. Then some entries, spoilt beforehand, are checked. */
    Samples time(int count) throws Exception {
      int[] samples = random.ints(32, 0, SIZE * SIZE).toArray();
      FloatBuffer left = floats(a);
      FloatBuffer right = floats(b);
      FloatBuffer result = floats(c);
      for (int at : samples) {
        result.put(at, Float.NaN);
      }
      Timing.Work multiply =
          () -> coordinator.distributedMatrixMultiply(DType.F32, a, b, c, SIZE, SIZE, SIZE);
      Samples seconds = Samples.seconds(count, multiply);
      for (int at : samples) {
        int row = at / SIZE;
        double expected = 0;
        for (int k = 0; k < SIZE; k++) {
          expected += (double) left.get(row * SIZE + k) * right.get(k * SIZE + at % SIZE);
        }
        if (Float.isNaN(result.get(at)) || Math.abs(result.get(at) - expected) > 0.01) {
          throw new AssertionError("entry " + at + " is " + result.get(at) + ", not " + expected);
        }
      }
      return seconds;
    }

    @Override
    public void close() {
      List.of(a, b, c).forEach(PinnedBuffer::close);
    }
  }
}
