package io.ctxpool.bench;

import io.ctxpool.AcquireOptions;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import java.util.ArrayList;
import java.util.List;

/**
 * An evictable scope of square layers. Each turns its input by one place, and the first also
 * multiplies it by the model's number. So a request reads every weight, and its answer is known
 * exactly.
 */
final class Model {
  static final ScopeOptions EVICTABLE = ScopeOptions.builder().evictable(true).build();
  static final int LAYERS = 16;
  static final int WIDTH = Bench.ON_GPU ? 4096 : 256;
  static final long BYTES = 4L * WIDTH * WIDTH * LAYERS;

  /** What a request allocates. */
  static final long SCRATCH = 2 * 4L * WIDTH;

  final Scope scope;
  private final int number;
  private final AcquireOptions options;
  private final List<DeviceBuffer> layers = new ArrayList<>();

  private Model(GpuRuntime gpu, int number) {
    this.scope = gpu.scope("model" + number, EVICTABLE);
    this.number = number;
    this.options = AcquireOptions.builder().scope(scope).reserveBytes(SCRATCH).build();
  }

  static List<Model> create(GpuRuntime gpu, ContextPool pool, int count) {
    float[] turn = new float[WIDTH * WIDTH];
    for (int row = 0; row < WIDTH; row++) {
      turn[row * WIDTH + (row + 1) % WIDTH] = 1;
    }
    List<Model> models = new ArrayList<>();
    try (DeviceBuffer template = gpu.device(0).allocate(DType.F32, WIDTH, WIDTH)) {
      try (Lease ctx = pool.acquire(0)) {
        ctx.upload(template, turn);
      }
      while (models.size() < count) {
        Model model = new Model(gpu, models.size() + 1);
        model.fill(pool, template);
        models.add(model);
      }
    }
    return models;
  }

  private void fill(ContextPool pool, DeviceBuffer template) {
    try (Lease ctx = pool.acquire(scope)) {
      for (int layer = 0; layer < LAYERS; layer++) {
        layers.add(scope.allocateUninitialized("w" + layer, 0, DType.F32, WIDTH, WIDTH));
        ctx.copy(template, layers.get(layer));
      }
      ctx.blas().scal(number, layers.get(0));
    }
  }

  /** Serves one request, and throws if its answer is wrong. */
  void serve(ContextPool pool, int seed) {
    float[] values = new float[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
      values[i] = (float) ((seed + i) & 63);
    }
    try (Lease ctx = pool.acquire(options);
        DeviceBuffer a = ctx.device().allocateUninitialized(DType.F32, 1, WIDTH);
        DeviceBuffer b = ctx.device().allocateUninitialized(DType.F32, 1, WIDTH)) {
      ctx.upload(a, values);
      for (int layer = 0; layer < LAYERS; layer += 2) {
        ctx.blas().gemm(a, layers.get(layer), b);
        ctx.blas().gemm(b, layers.get(layer + 1), a);
      }
      ctx.download(a, values);
    }
    for (int i = 0; i < WIDTH; i++) {
      if (values[(i + LAYERS) % WIDTH] != (float) (number * ((seed + i) & 63))) {
        throw new IllegalStateException(scope + " gave a wrong answer");
      }
    }
  }
}
