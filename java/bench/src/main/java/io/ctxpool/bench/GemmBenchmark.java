package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.Recording;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.openjdk.jmh.annotations.Benchmark;
import org.openjdk.jmh.annotations.Param;
import org.openjdk.jmh.annotations.Scope;
import org.openjdk.jmh.annotations.Setup;
import org.openjdk.jmh.annotations.State;
import org.openjdk.jmh.annotations.TearDown;
import org.openjdk.jmh.infra.BenchmarkParams;
import org.openjdk.jmh.infra.ThreadParams;

/** Square products. The threads share one input, and each has its own other input and output. */
@State(Scope.Benchmark)
public class GemmBenchmark {
  /** The driver's figure at the end of the last trial, with everything still open. */
  static volatile long freeBytesInUse;

  @Param("64")
  public int size;

  @Param("F32")
  public String type;

  /** How many products an invocation enqueues before it waits for them. */
  @Param("1")
  public int batch;

  private final List<DeviceBuffer> matrices = new ArrayList<>();
  private ContextPool pool;
  private Recording chain;

  @Setup
  public void open(BenchmarkParams params) {
    int threads = params.getThreads();
    DType dtype = DType.valueOf(type);
    pool = Shared.GPU.limitedPool(threads, threads);
    for (int i = 0; i < 1 + 2 * threads; i++) {
      matrices.add(Shared.GPU.device(0).allocate(dtype, size, size));
    }
    try (Lease ctx = pool.acquire(0)) {
      DeviceBuffer first = matrices.get(0);
      if (dtype == DType.BF16) {
        ctx.upload(first, RandomValues.bfloats(size * size));
      } else {
        ctx.upload(first, RandomValues.floats(size * size));
      }
      matrices.subList(1, matrices.size()).forEach(matrix -> ctx.copy(first, matrix));
      ctx.synchronize();
    }
    chain =
        Shared.GPU.record(
            0,
            r -> {
              for (int i = 0; i < batch; i++) {
                r.blas().gemm(matrices.get(0), matrices.get(1), matrices.get(2));
              }
            });
  }

  @TearDown
  public void close() {
    freeBytesInUse = Shared.GPU.device(0).freeBytes();
    chain.close();
    matrices.forEach(DeviceBuffer::close);
    pool.close();
  }

  @Benchmark
  public void replay(ThreadParams thread) {
    DeviceBuffer b = matrices.get(1 + 2 * thread.getThreadIndex());
    DeviceBuffer c = matrices.get(2 + 2 * thread.getThreadIndex());
    try (Lease ctx = pool.acquire(0)) {
      ctx.run(chain, Map.of(matrices.get(1), b, matrices.get(2), c));
      ctx.synchronize();
    }
  }

  @Benchmark
  public void multiply(ThreadParams thread) {
    DeviceBuffer a = matrices.get(0);
    DeviceBuffer b = matrices.get(1 + 2 * thread.getThreadIndex());
    DeviceBuffer c = matrices.get(2 + 2 * thread.getThreadIndex());
    try (Lease ctx = pool.acquire(0)) {
      for (int i = 0; i < batch; i++) {
        ctx.blas().gemm(a, b, c);
      }
      ctx.synchronize();
    }
  }
}
