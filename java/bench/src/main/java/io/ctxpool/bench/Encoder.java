package io.ctxpool.bench;

import static io.ctxpool.DType.F32;
import static io.ctxpool.DType.I32;

import io.ctxpool.Activation;
import io.ctxpool.Blas;
import io.ctxpool.ContextPool;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GemmOptions;
import io.ctxpool.KernelSource;
import io.ctxpool.Launch;
import io.ctxpool.Lease;
import io.ctxpool.Recording;
import io.ctxpool.Scope;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.ThreadLocalRandom;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.stream.IntStream;

/** One query of 16 tokens through all-MiniLM-L6-v2's layers, with random weights. */
final class Encoder {
  private static final int TOKENS = 16;
  private static final int WIDTH = 384;
  private static final int HEADS = 12;
  private static final int WORDS = 30522;
  private static final List<int[]> QUERIES =
      IntStream.range(0, 8)
          .mapToObj(seed -> new Random(seed).ints(TOKENS, 0, WORDS).toArray())
          .toList();

  private static final KernelSource KERNELS =
      KernelSource.cuda(
          """
          enum { TOKENS = 16, WIDTH = 384, HEAD = 32 };
          __device__ float block_sum(float own) {
            __shared__ float warps[WIDTH / 32];
            for (int lanes = 1; lanes < 32; lanes *= 2) own += __shfl_xor_sync(~0u, own, lanes);
            __syncthreads();
            warps[threadIdx.x / 32] = own;
            __syncthreads();
            float sum = 0;
            for (float warp : warps) sum += warp;
            return sum;
          }
          extern "C" __global__ void embed(float* out, const int* ids, const float* words) {
            out[blockIdx.x * WIDTH + threadIdx.x] = words[ids[blockIdx.x] * WIDTH + threadIdx.x];
          }
          extern "C" __global__ void normalize(float* x, const float* more, const float* affine) {
            int column = threadIdx.x, at = blockIdx.x * WIDTH + column;
            float sum = x[at] + more[at], centred = sum - block_sum(sum) / WIDTH;
            float scaled = centred * rsqrtf(block_sum(centred * centred) / WIDTH + 1e-12f);
            x[at] = scaled * (1 + affine[column]) + affine[WIDTH + column];
          }
          __device__ int by_head() {
            return (threadIdx.x / HEAD * TOKENS + blockIdx.x) * HEAD + threadIdx.x % HEAD;
          }
          extern "C" __global__ void split(float* heads, const float* rows) {
            for (int part = 0; part < 3; part++)
              heads[part * TOKENS * WIDTH + by_head()] = rows[(blockIdx.x * 3 + part) * WIDTH + threadIdx.x];
          }
          extern "C" __global__ void merge(float* rows, const float* heads) {
            rows[blockIdx.x * WIDTH + threadIdx.x] = heads[by_head()];
          }
          extern "C" __global__ void softmax(float* scores) {
            float &own = scores[blockIdx.x * WIDTH + threadIdx.x], most = own;
            for (int lanes = 1; lanes < TOKENS; lanes *= 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, lanes));
            float weight = expf(own - most), sum = weight;
            for (int lanes = 1; lanes < TOKENS; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
            own = weight / sum;
          }
          extern "C" __global__ void mean(float* out, const float* x) {
            float sum = 0;
            for (int token = 0; token < TOKENS; token++) sum += x[token * WIDTH + threadIdx.x];
            out[threadIdx.x] = sum * rsqrtf(block_sum(sum * sum));
          }
          """);

  /** A lease's calls, or a recorder's. */
  private record Calls(
      Blas blas, Consumer<Launch> launch, Function<long[], DeviceBuffer> temporary) {
    DeviceBuffer floats(long... shape) {
      return temporary.apply(shape);
    }

    void kernel(String name, int blocks, DeviceBuffer out, DeviceBuffer... inputs) {
      Launch.Builder call = Launch.builder(Shared.GPU.kernel(name)).grid(blocks).block(WIDTH);
      call.writes(out);
      Arrays.stream(inputs).forEach(call::reads);
      launch.accept(call.build());
    }
  }

  private final Scope scope;
  private final ContextPool pool;
  private final boolean tf32;

  /** Filled by the first query. */
  private final Map<String, DeviceBuffer> weights = new HashMap<>();

  private Encoder(Scope scope, ContextPool pool, boolean tf32) {
    this.tf32 = tf32;
    this.scope = scope;
    this.pool = pool;
  }

  static void measure(Bench bench, int threads, boolean tf32) throws Exception {
    for (String name : new String[] {"embed", "normalize", "split", "merge", "softmax", "mean"}) {
      var unused = Shared.GPU.loadKernel(name, KERNELS);
    }

    try (Scope scope = Shared.GPU.scope("encoder");
        ContextPool pool = Shared.GPU.limitedPool(threads, threads);
        DeviceBuffer ids = Shared.GPU.device(0).allocate(I32, TOKENS);
        DeviceBuffer vector = Shared.GPU.device(0).allocate(F32, WIDTH)) {
      Encoder encoder = new Encoder(scope, pool, tf32);
      Body direct =
          (ctx, in, out) ->
              encoder.encode(
                  new Calls(ctx.blas(), ctx::launch, it -> ctx.temporary(F32, it)), in, out);
      List<float[]> expected =
          QUERIES.stream().map(query -> encoder.answer(query, direct)).toList();
      try (Recording whole =
          Shared.GPU.record(
              0,
              r ->
                  encoder.encode(
                      new Calls(r.blas(), r::launch, it -> r.temporary(F32, it)), ids, vector))) {
        Body recorded = (ctx, in, out) -> ctx.run(whole, Map.of(ids, in, vector, out));
        for (int count : tf32 ? new int[] {threads} : new int[] {1, threads, 10 * threads}) {
          Crowd ours = encoder.crowd(bench, count, recorded, expected);
          Crowd theirs = encoder.crowd(bench, count, direct, expected);
          String name = "encoder, recorded, " + (tf32 ? "TF32" : "F32") + ", threads=" + count;
          Row.of(name, ours.perSecond().times(1e-3), "k/s")
              .beside("direct calls", theirs.perSecond().times(1e-3))
              .print();
          Row.of("  p99", ours.millis(99), "ms").beside("direct calls", theirs.millis(99)).print();
        }
      }
    }
  }

  private Crowd crowd(Bench bench, int threads, Body body, List<float[]> expected)
      throws Exception {
    Crowd.Timed checked =
        () -> {
          long start = System.nanoTime();
          int which = ThreadLocalRandom.current().nextInt(QUERIES.size());
          float[] found = answer(QUERIES.get(which), body);
          if (Float.isNaN(found[0]) || !Arrays.equals(found, expected.get(which))) {
            throw new AssertionError("a query's answer is wrong");
          }
          return System.nanoTime() - start;
        };
    return Crowd.run(bench, threads, checked);
  }

  private interface Body {
    void enqueue(Lease ctx, DeviceBuffer ids, DeviceBuffer vector);
  }

  private float[] answer(int[] query, Body body) {
    try (Lease ctx = pool.acquire(0)) {
      DeviceBuffer ids = ctx.temporary(I32, TOKENS);
      DeviceBuffer vector = ctx.temporary(F32, WIDTH);
      ctx.upload(ids, query);
      body.enqueue(ctx, ids, vector);
      return ctx.downloadFloats(vector);
    }
  }

  private void encode(Calls on, DeviceBuffer ids, DeviceBuffer vector) {
    DeviceBuffer x = on.floats(TOKENS, WIDTH);
    DeviceBuffer y = on.floats(TOKENS, WIDTH);
    DeviceBuffer merged = on.floats(TOKENS, WIDTH);
    DeviceBuffer rows = on.floats(TOKENS, 3 * WIDTH);
    DeviceBuffer wide = on.floats(TOKENS, 4 * WIDTH);
    DeviceBuffer scores = on.floats(HEADS, TOKENS, TOKENS);
    DeviceBuffer heads = on.floats(3 * HEADS, TOKENS, WIDTH / HEADS);
    DeviceBuffer queries = heads.slice(0, HEADS);
    DeviceBuffer keys = heads.slice(HEADS, HEADS);
    DeviceBuffer values = heads.slice(2 * HEADS, HEADS);
    GemmOptions attend = GemmOptions.builder().transposeB(true).alpha(1 / Math.sqrt(32)).build();
    on.kernel("embed", TOKENS, x, ids, weight("words", WORDS, WIDTH));
    on.kernel("normalize", TOKENS, x, weight("places", TOKENS, WIDTH), weight("norm", 2, WIDTH));
    for (int layer = 0; layer < 6; layer++) {
      dense(on, layer + "qkv", x, rows, Activation.NONE);
      on.kernel("split", TOKENS, heads, rows);
      on.blas.gemm(queries, keys, scores, attend);
      on.kernel("softmax", HEADS * TOKENS * TOKENS / WIDTH, scores);
      on.blas.gemm(scores, values, queries);
      on.kernel("merge", TOKENS, merged, queries);
      dense(on, layer + "mix", merged, y, Activation.NONE);
      on.kernel("normalize", TOKENS, x, y, weight(layer + "norm1", 2, WIDTH));
      dense(on, layer + "up", x, wide, Activation.GELU);
      dense(on, layer + "down", wide, y, Activation.NONE);
      on.kernel("normalize", TOKENS, x, y, weight(layer + "norm2", 2, WIDTH));
    }
    on.kernel("mean", 1, vector, x);
  }

  private void dense(Calls on, String name, DeviceBuffer in, DeviceBuffer out, Activation then) {
    DeviceBuffer bias = weight(name + ".bias", out.shape()[1]);
    GemmOptions fused =
        GemmOptions.builder().transposeB(true).tf32(tf32).bias(bias).activation(then).build();
    on.blas.gemm(in, weight(name, out.shape()[1], in.shape()[1]), out, fused);
  }

  private DeviceBuffer weight(String name, long... shape) {
    DeviceBuffer known = weights.get(name);
    if (known != null) {
      return known;
    }
    DeviceBuffer made = scope.allocate(name, 0, F32, shape);
    try (Lease ctx = pool.acquire(0)) {
      ctx.upload(made, RandomValues.floats((int) made.elements()));
      ctx.blas().scal(0.04, made);
    }
    weights.put(name, made);
    return made;
  }
}
