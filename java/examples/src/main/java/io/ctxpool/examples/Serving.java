package io.ctxpool.examples;

import io.ctxpool.AcquireOptions;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.Residency;
import io.ctxpool.ResidencyStats;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;

/**
 * Serves 24 models from a device that holds 6 and a host that holds 12 more. The rest wait on disk.
 */
final class Serving {
  private static final int MODELS = 24;
  private static final int REQUESTS = 2000;
  private static final int WIDTH = 1024;
  private static final long MODEL_BYTES = 4L * WIDTH * WIDTH;
  private static final long REQUEST_BYTES = 2 * 4L * WIDTH;

  private Serving() {}

  /** Returns whether every answer was right. */
  static boolean run(Path folder) throws InterruptedException, ExecutionException {
    writeModels(folder);
    ScopeOptions evictable = ScopeOptions.builder().evictable(true).build();
    try (GpuRuntime gpu =
            GpuRuntime.builder()
                .memoryLimit(6 * MODEL_BYTES + 8 * REQUEST_BYTES)
                .hostMemoryLimit(12 * MODEL_BYTES)
                .spillTo(folder.resolve("spill"))
                .open();
        ContextPool pool = gpu.limitedPool(8, 8)) {
      for (int i = 0; i < MODELS; i++) {
        gpu.scope("model" + i, evictable).load(file(folder, i), 0);
      }
      System.out.printf(
          "%d models, %d MiB in all, under a limit of %d MiB on %s%n",
          gpu.scopes().size(),
          gpu.sizeBytes() >> 20,
          gpu.device(0).memoryStats().limitBytes() >> 20,
          gpu.device(0).name());
      int right = serveAll(gpu, pool);
      report(gpu.residencyStats());
      System.out.printf(
          "%s%d of %d answers were right%n",
          right == REQUESTS ? "ok      " : "FAILED  ", right, REQUESTS);
      return right == REQUESTS;
    }
  }

  /**
   * One request. The acquire brings the model to the device, and keeps it there until the lease
   * closes.
   */
  private static float[] predict(ContextPool pool, Scope model, float[] input) {
    float[] output = new float[WIDTH];
    try (Lease ctx =
            pool.acquire(
                AcquireOptions.builder().scope(model).reserveBytes(REQUEST_BYTES).build());
        DeviceBuffer x = ctx.device().allocate(DType.F32, 1, WIDTH);
        DeviceBuffer y = ctx.device().allocate(DType.F32, 1, WIDTH)) {
      ctx.upload(x, input);
      ctx.blas().gemm(x, model.buffer("weights"), y);
      ctx.download(y, output);
    }
    return output;
  }

  /**
   * From 16 threads, with the first models far more popular than the last. Returns how many answers
   * were right.
   */
  private static int serveAll(GpuRuntime gpu, ContextPool pool)
      throws InterruptedException, ExecutionException {
    ExecutorService threads = Executors.newFixedThreadPool(16);
    try {
      Random random = new Random(1);
      List<Future<Boolean>> answers = new ArrayList<>();
      while (answers.size() < REQUESTS) {
        int i = (int) (Math.pow(random.nextDouble(), 4) * MODELS);
        int value = random.nextInt(100);
        answers.add(
            threads.submit(
                () ->
                    Arrays.equals(
                        predict(pool, gpu.scope("model" + i), filled(value)),
                        filled(value * (i + 1)))));
      }
      int right = 0;
      for (Future<Boolean> answer : answers) {
        right += answer.get() ? 1 : 0;
      }
      return right;
    } finally {
      threads.shutdownNow();
    }
  }

  private static void report(ResidencyStats stats) {
    System.out.printf(
        "%d requests found their model on the device; %d waited for it, %.1f ms on average%n",
        stats.hits(),
        stats.misses(),
        stats.waitTime().toNanos() / 1e6 / (double) Math.max(1, stats.misses()));
    System.out.printf(
        "%d wakes and %d evictions. Now %d are on the device, %d on the host and %d on disk%n",
        stats.wakes(),
        stats.evictions(),
        stats.scopes(Residency.DEVICE),
        stats.scopes(Residency.HOST),
        stats.scopes(Residency.DISK));
  }

  /** Model {@code i} multiplies its input by {@code i + 1}. */
  private static void writeModels(Path folder) {
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(1, 1)) {
      DeviceBuffer weights = gpu.allocate("weights", 0, DType.F32, WIDTH, WIDTH);
      float[] values = new float[WIDTH * WIDTH];
      for (int i = 0; i < MODELS; i++) {
        for (int row = 0; row < WIDTH; row++) {
          values[row * WIDTH + row] = (float) (i + 1);
        }
        pool.current(0).upload(weights, values);
        gpu.export(file(folder, i));
      }
    }
  }

  private static Path file(Path folder, int model) {
    return folder.resolve("model" + model + ".safetensors");
  }

  private static float[] filled(int value) {
    float[] values = new float[WIDTH];
    Arrays.fill(values, (float) value);
    return values;
  }
}
