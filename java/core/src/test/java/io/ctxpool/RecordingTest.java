package io.ctxpool;

import static io.ctxpool.DType.BF16;
import static io.ctxpool.DType.F16;
import static io.ctxpool.DType.F32;
import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import java.lang.ref.WeakReference;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Recordings, and what a layer needs around them: fused products, halves and temporaries. */
class RecordingTest extends RuntimeFixture {
  private ContextPool pool;

  @BeforeEach
  void openThePool() {
    pool = gpu.limitedPool(4, 4);
  }

  private DeviceBuffer holding(DType dtype, long[] shape, float... values) {
    DeviceBuffer buffer = gpu.device(0).allocate(dtype, shape);
    try (Lease ctx = pool.acquire()) {
      ctx.upload(buffer, values);
    }
    return buffer;
  }

  @Test
  void threadsRunOneFusedLayerOnTheirOwnTemporaries() {
    DeviceBuffer weights = holding(BF16, new long[] {2, 2}, 1, -1, 2, -2);
    DeviceBuffer bias = holding(F32, new long[] {2}, 0.5f, 10);
    GemmOptions relu = GemmOptions.builder().bias(bias).activation(Activation.RELU).build();
    DeviceBuffer x = gpu.device(0).allocate(F32, 1, 2);
    DeviceBuffer y = gpu.device(0).allocate(F32, 1, 2);
    try (Recording layer =
        gpu.record(
            0,
            r -> {
              DeviceBuffer narrow = r.temporary(BF16, 1, 2);
              r.copy(x, narrow);
              r.blas().gemm(narrow, weights, y, relu);
            })) {
      x.close();
      long used = gpu.device(0).usedBytes();
      IntStream.range(0, 200)
          .parallel()
          .forEach(
              i -> {
                try (Lease ctx = pool.acquire()) {
                  DeviceBuffer input = ctx.temporary(F32, 1, 2);
                  DeviceBuffer output = ctx.temporary(F32, 1, 2);
                  ctx.upload(input, new float[] {i, 1});
                  ctx.run(layer, Map.of(x, input, y, output));
                  assertArrayEquals(
                      new float[] {i + 2.5f, Math.max(8 - i, 0)}, ctx.downloadFloats(output));
                }
              });
      assertEquals(used, gpu.device(0).usedBytes());
    }
  }

  @Test
  void aRecordingKeepsItsBuffersFromBeingReclaimed() {
    DeviceBuffer out = gpu.device(0).allocate(F32, 2);
    List<WeakReference<DeviceBuffer>> watched = new ArrayList<>();
    Recording recording =
        gpu.record(
            0,
            r -> {
              DeviceBuffer constant = holding(F16, new long[] {2}, 3, 4);
              watched.add(new WeakReference<>(constant));
              r.copy(constant, out);
            });
    System.gc();
    assertNotNull(watched.get(0).get());
    try (Lease ctx = pool.acquire()) {
      ctx.run(recording);
      assertArrayEquals(new float[] {3, 4}, ctx.downloadFloats(out));
      recording.close();
      recording.close();
      assertFails(IllegalStateException.class, () -> ctx.run(recording), "recording", "closed");
    }
  }

  @Test
  void misuseIsAnExceptionThatNamesTheCause() {
    DeviceBuffer x = gpu.device(0).allocate(F32, 2);
    List<Recorder> escaped = new ArrayList<>();
    Recording zeroing = gpu.record(0, escaped::add);
    assertFails(IllegalStateException.class, () -> escaped.get(0).zero(x), "recorder", "closed");
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.record(0, r -> r.blas().nrm2(x)),
        "cannot be recorded");
    assertFails(IllegalArgumentException.class, () -> gpu.record(7, r -> {}), "7");
    try (Lease ctx = pool.acquire()) {
      ctx.run(zeroing);
      assertFails(
          IllegalArgumentException.class, () -> ctx.run(zeroing, Map.of(x, x)), "does not use");
      assertFails(IllegalArgumentException.class, () -> ctx.downloadInts(x), "do not match");
      assertFails(IllegalArgumentException.class, () -> ctx.temporary(F32, -1), "-1");
    }
  }

  @Test
  void temporariesEndWithTheirOwnLeaseAndMayBeClosedSooner() {
    Device device = gpu.device(0);
    Lease outer = pool.acquire();
    DeviceBuffer kept = outer.temporary(DType.I64, 2);
    long used = device.usedBytes();
    DeviceBuffer view;
    DeviceBuffer successor;
    try (Lease inner = pool.acquire()) {
      view = inner.temporary(F32, 1000).slice(0, 10);
      inner.temporary(DType.F64, 1).close();
      successor = device.allocate(DType.F64, 1);
    }
    assertFails(IllegalStateException.class, () -> outer.zero(view), "closed");
    assertArrayEquals(new double[1], outer.downloadDoubles(successor));
    successor.close();
    assertEquals(used, device.usedBytes());
    outer.upload(kept, new long[] {5, 6});
    assertArrayEquals(new long[] {5, 6}, outer.downloadLongs(kept));
    outer.close();
    assertFails(IllegalStateException.class, () -> outer.temporary(F32, 1), "closed");
    assertEquals(0, device.usedBytes());
  }

  @Test
  @NeedsGpu
  void kernelsOfOneSourceAreRecorded() {
    KernelSource source =
        KernelSource.cuda(
            """
            extern "C" __global__ void add(int* x, int more) { *x += more; }
            extern "C" __global__ void twice(int* x) { *x *= 2; }
            """);
    Kernel add = gpu.loadKernel("add", source);
    Kernel twice = gpu.loadKernel("twice", source);
    DeviceBuffer x = gpu.device(0).allocate(DType.I32, 1);
    Recording step =
        gpu.record(
            0,
            r -> {
              r.launch(Launch.builder(add).grid(1).block(1).writes(x).value(1).build());
              r.launch(Launch.builder(twice).grid(1).block(1).writes(x).build());
            });
    try (Lease ctx = pool.acquire()) {
      IntStream.range(0, 4).forEach(i -> ctx.run(step));
      assertArrayEquals(new int[] {30}, ctx.downloadInts(x));
    }
  }
}
