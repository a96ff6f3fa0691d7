package io.ctxpool.examples;

import static io.ctxpool.DType.F32;
import static io.ctxpool.examples.Digits.CLASSES;
import static io.ctxpool.examples.Digits.FEATURES;

import io.ctxpool.Checkpointable;
import io.ctxpool.ContextPool;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GemmOptions;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.function.Consumer;
import java.util.stream.IntStream;

/**
 * Trains a ridge classifier on sixteen threads that share four contexts. Kill it at any moment: run
 * again with the same directory, it carries on and ends with the very same weights.
 */
public final class Training {
  private static final int WORKERS = 16;
  private static final int STEPS = 9;
  private static final int BATCH = 10;
  private static final int TRAINING_IMAGES = WORKERS * STEPS * BATCH;
  private static final float RIDGE = 1;
  private static final GemmOptions ADD_TRANSPOSED =
      GemmOptions.builder().transposeA(true).beta(1).build();

  private Training() {}

  /** The one argument is the checkpoint directory. */
  public static void main(String[] args) throws IOException {
    try (GpuRuntime gpu = GpuRuntime.open()) {
      run(gpu, Path.of(args.length > 0 ? args[0] : "digits-checkpoint"), System.out::println);
    }
  }

  /** Starts afresh or carries on, and returns the accuracy. The weights are left in "weights". */
  static double run(GpuRuntime gpu, Path directory, Consumer<String> log) throws IOException {
    log.accept("back end: " + gpu.backend() + ", " + gpu.device(0).name());
    gpu.restoreIfPresent(directory)
        .ifPresent(
            restored ->
                log.accept(
                    "restored checkpoint %d in %d ms"
                        .formatted(
                            restored.generation(),
                            restored.copyTime().plus(restored.replayTime()).toMillis())));

    Digits digits = Digits.load();
    List<Worker> workers = IntStream.range(0, WORKERS).mapToObj(i -> new Worker(gpu, i)).toList();
    workers.forEach(worker -> gpu.register("worker" + worker.id, worker));

    ExecutorService threads = Executors.newFixedThreadPool(WORKERS);
    try (ContextPool pool = gpu.limitedPool(4, 4)) {
      while (workers.stream().anyMatch(worker -> worker.step < STEPS)) {
        CompletableFuture<?>[] steps =
            workers.stream()
                .filter(worker -> worker.step < STEPS)
                .map(
                    worker -> CompletableFuture.runAsync(() -> worker.learn(pool, digits), threads))
                .toArray(CompletableFuture<?>[]::new);
        // The threads are at work meanwhile. Each lease is wholly in the checkpoint or wholly out.
        long checkpoint = gpu.checkpoint(directory).generation();
        CompletableFuture.allOf(steps).join();
        int seen = BATCH * workers.stream().mapToInt(worker -> worker.step).sum();
        log.accept("checkpoint %d; %d of %d images".formatted(checkpoint, seen, TRAINING_IMAGES));
      }

      DeviceBuffer weights = gpu.getOrAllocate("weights", 0, F32, FEATURES, CLASSES);
      try (Lease ctx = pool.acquire(0)) {
        solve(ctx, workers, weights);
        double accuracy =
            test(ctx, digits.slice(TRAINING_IMAGES, digits.size() - TRAINING_IMAGES), weights);
        log.accept("held-out accuracy: %.1f%%".formatted(100 * accuracy));
        return accuracy;
      }
    } finally {
      threads.shutdown();
    }
  }

  /** Sums xᵀx and xᵀy over its own images, so no sum depends on how the threads were scheduled. */
  private static final class Worker implements Checkpointable {
    final int id;
    final DeviceBuffer xx;
    final DeviceBuffer xy;
    int step;

    Worker(GpuRuntime gpu, int id) {
      this.id = id;
      // Named buffers are checkpointed. After a restore these exist already.
      this.xx = gpu.getOrAllocate("xx" + id, 0, F32, FEATURES, FEATURES);
      this.xy = gpu.getOrAllocate("xy" + id, 0, F32, FEATURES, CLASSES);
    }

    void learn(ContextPool pool, Digits digits) {
      Digits batch = digits.slice((id * STEPS + step) * BATCH, BATCH);
      float[] features = batch.features();
      try (DeviceBuffer x = xx.device().allocate(F32, BATCH, FEATURES);
          DeviceBuffer y = xx.device().allocate(F32, BATCH, CLASSES)) {
        // No checkpoint falls inside a step, and none follows one that has thrown.
        pool.acquire(0)
            .step(
                ctx -> {
                  ctx.upload(x, features);
                  ctx.upload(y, batch.targets());
                  ctx.blas().gemm(x, x, xx, ADD_TRANSPOSED);
                  ctx.blas().gemm(x, y, xy, ADD_TRANSPOSED);
                  step++;
                });
      }
    }

    @Override
    public byte[] save() {
      return ByteBuffer.allocate(Integer.BYTES).putInt(step).array();
    }

    @Override
    public void restore(byte[] state) {
      step = ByteBuffer.wrap(state).getInt();
    }
  }

  /** Solves (xᵀx + ridge·I)·weights = xᵀy. */
  private static void solve(Lease ctx, List<Worker> workers, DeviceBuffer weights) {
    float[] ridge = new float[FEATURES * FEATURES];
    IntStream.range(0, FEATURES).forEach(i -> ridge[i * FEATURES + i] = RIDGE);
    try (DeviceBuffer xx = ctx.device().allocate(F32, FEATURES, FEATURES);
        DeviceBuffer xy = ctx.device().allocate(F32, FEATURES, CLASSES)) {
      ctx.upload(xx, ridge);
      for (Worker worker : workers) {
        ctx.blas().axpy(1, worker.xx, xx);
        ctx.blas().axpy(1, worker.xy, xy);
      }
      ctx.solver().cholesky(xx, xx);
      ctx.solver().choleskySolve(xx, xy, weights);
    }
  }

  private static double test(Lease ctx, Digits heldOut, DeviceBuffer weights) {
    float[] scores = new float[heldOut.size() * CLASSES];
    try (DeviceBuffer x = ctx.device().allocate(F32, heldOut.size(), FEATURES);
        DeviceBuffer y = ctx.device().allocate(F32, heldOut.size(), CLASSES)) {
      ctx.upload(x, heldOut.features());
      ctx.blas().gemm(x, weights, y);
      ctx.download(y, scores);
    }
    return heldOut.accuracy(scores);
  }
}
