package io.ctxpool.djl;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import io.ctxpool.AcquireOptions;
import io.ctxpool.Context;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.NeedsGpu;
import io.ctxpool.Residency;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import io.ctxpool.SuspendLevel;
import java.util.Arrays;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class BufferViewTest extends DjlFixture {
  private static final Class<IllegalArgumentException> REFUSED = IllegalArgumentException.class;
  private static final float[] VALUES = {1, 2, 3, 4};

  @Test
  void eachSideSeesWhatTheOtherWrites() {
    DeviceBuffer buffer = filled(gpu);
    NDArray view = DjlBuffers.view(ctx(), buffer, manager);
    NDArray row = DjlBuffers.view(ctx(), buffer.slice(1, 1), manager);
    assertEquals(device, view.getDevice());
    assertEquals(new Shape(2, 2), view.getShape());

    write(buffer, () -> row.muli(10));
    assertArrayEquals(new float[] {1, 2, 30, 40}, download(buffer));
    ctx().zero(buffer.slice(0, 1));
    write(buffer, () -> assertArrayEquals(new float[] {0, 0, 30, 40}, view.toFloatArray()));
  }

  @ParameterizedTest
  @CsvSource({"BOOLEAN", "UINT8", "INT8", "INT32", "INT64", "FLOAT16", "FLOAT32", "FLOAT64"})
  void eachTypeOfTheEngineCanBeViewed(DataType type) {
    NDArray array = manager.arange(6f).toType(type, false);
    NDArray view = DjlBuffers.view(ctx(), DjlBuffers.toBuffer(ctx(), array), manager);
    assertEquals(type, view.getDataType());
    assertArrayEquals(array.toByteArray(), view.toByteArray());
  }

  @Test
  void scalarsAndEmptyBuffersCanBeViewed() {
    DeviceBuffer scalar = DjlBuffers.toBuffer(ctx(), manager.create(7f));
    DeviceBuffer empty = gpu.allocate("empty", 0, DType.F32, 3, 0);
    assertEquals(7, DjlBuffers.view(ctx(), scalar, manager).getFloat());
    assertEquals(new Shape(3, 0), DjlBuffers.view(ctx(), empty, manager).getShape());
  }

  @Test
  void aBlockIsInOrderWithOtherContextsAndWithDjlsOwnWork() {
    int n = device.isGpu() ? 4096 : 256;
    DeviceBuffer ones = DjlBuffers.toBuffer(ctx(), manager.ones(new Shape(n, n)));
    DeviceBuffer product = gpu.allocate("product", 0, DType.F32, n, n);
    NDArray view = DjlBuffers.view(ctx(), product, manager);
    NDArray identity = manager.eye(n);
    NDArray[] inside = new NDArray[1];
    try (Lease other = pool.acquire(AcquireOptions.builder().freshOwner().build())) {
      for (int round = 1; round <= 3; round++) {
        NDArray before = manager.full(new Shape(n, n), (float) round * n).matMul(identity);
        other.blas().gemm(ones, ones, product);
        write(product, () -> inside[0] = view.addi(before).matMul(identity));
        NDArray after = inside[0].min();
        other.zero(product);
        assertEquals(n + round * n, after.getFloat());
      }
    }
    assertEquals(0, download(product)[n * n - 1]);
  }

  @Test
  @NeedsGpu
  void pyTorchIsOnTheContextsStreamOnlyInsideABlock() {
    long stream = ctx().streamHandle();
    int ordinal = device.getDeviceId();
    Runnable failing =
        () -> {
          assertEquals(stream, LibTorch.currentStream(ordinal));
          throw new IllegalStateException("on purpose");
        };
    assertFails(IllegalStateException.class, () -> write(filled(gpu), failing), "on purpose");
    assertNotEquals(stream, LibTorch.currentStream(ordinal));
  }

  @Test
  void memoryOutlastsItsBufferAndItsViewUntilTheManagerCloses() {
    NDManager owner = manager.newSubManager();
    DeviceBuffer buffer = filled(gpu);
    NDArray view = DjlBuffers.view(ctx(), buffer, owner);
    NDArray slice = view.get("1");
    view.close();
    buffer.close();

    gpu.trim();
    try (DeviceBuffer successor = gpu.allocate("w", 0, DType.F32, 2, 2)) {
      ctx().upload(successor, new float[] {9, 9, 9, 9});
      ctx().synchronize();
    }
    assertArrayEquals(new float[] {3, 4}, slice.toFloatArray());
    assertTrue(gpu.device(0).usedBytes() > 0);
    owner.close();
    assertEquals(0, gpu.device(0).usedBytes());
  }

  @Test
  void aViewKeepsItsMemoryInAnotherManagerOrInNone() {
    NDManager first = manager.newSubManager();
    NDManager second = manager.newSubManager();
    DeviceBuffer buffer = filled(gpu);
    NDArray view = DjlBuffers.view(ctx(), buffer, first);
    buffer.close();
    view.detach();
    first.close();
    view.attach(second);
    NDArray slice = view.get("0");
    view.close();

    assertTrue(gpu.device(0).usedBytes() > 0);
    assertArrayEquals(new float[] {1, 2}, slice.toFloatArray());
    second.close();
    assertEquals(0, gpu.device(0).usedBytes());
  }

  @Test
  void aViewOutlastsTheRuntime() {
    NDArray view = DjlBuffers.view(ctx(), filled(gpu.scope("model")), manager);
    gpu.close();
    assertArrayEquals(new float[] {2, 3, 4, 5}, view.addi(1).toFloatArray());
  }

  @Test
  void aViewWorksAgainAfterAnEvictionAndASuspension() {
    Scope scope = gpu.scope("model", ScopeOptions.builder().evictable(true).build());
    DeviceBuffer buffer = filled(scope);
    NDArray view = DjlBuffers.view(ctx(), buffer, manager);
    for (int round = 0; round < 2; round++) {
      scope.evict();
      assertEquals(Residency.HOST, scope.residency());
      try (Lease lease = pool.acquire(scope)) {
        DjlBuffers.run(lease, List.of(), List.of(buffer), () -> view.muli(2));
      }
      gpu.suspend(SuspendLevel.MEMORY);
      gpu.resume();
    }
    assertArrayEquals(new float[] {4, 8, 12, 16}, download(buffer));
  }

  @Test
  void settingAViewWritesToItsBuffer() {
    DeviceBuffer buffer = filled(gpu);
    NDArray view = DjlBuffers.view(ctx(), buffer, manager);
    write(buffer, () -> view.set(new float[] {5, 6, 7, 8}));
    assertArrayEquals(new float[] {5, 6, 7, 8}, download(buffer));
    write(buffer, () -> view.intern(view.neg()));
    assertArrayEquals(new float[] {-5, -6, -7, -8}, download(buffer));
    assertFails(REFUSED, () -> view.intern(manager.ones(new Shape(3))), "F32[3]");
  }

  @Test
  void aCopyBetweenABufferAndItsOwnViewIsWhole() {
    NDArray start = manager.arange(64f * 64).reshape(64, 64);
    DeviceBuffer buffer = DjlBuffers.toBuffer(ctx(), start);
    NDArray turned = DjlBuffers.view(ctx(), buffer, manager).transpose();
    DjlBuffers.copy(ctx(), turned, buffer);
    assertArrayEquals(start.transpose().toFloatArray(), download(buffer));
    DjlBuffers.copy(ctx(), buffer, turned);
    assertArrayEquals(start.toFloatArray(), download(buffer));
  }

  @Test
  void whatCannotBeViewedIsRefusedWithItsCause() {
    DeviceBuffer buffer = filled(gpu);
    DeviceBuffer brain = gpu.allocate("brain", 0, DType.BF16, 2);
    NDManager elsewhere = manager.newSubManager(device.isGpu() ? Device.cpu() : Device.gpu());
    NDManager closed = manager.newSubManager();
    closed.close();

    assertFails(REFUSED, () -> DjlBuffers.view(ctx(), brain, manager), "BF16");
    assertFails(REFUSED, () -> DjlBuffers.view(ctx(), buffer, elsewhere), "needs a manager on");
    assertFails(
        IllegalStateException.class, () -> DjlBuffers.view(ctx(), buffer, closed), "closed");
    Arrays.asList(buffer, brain).forEach(DeviceBuffer::close);
    assertFails(
        IllegalStateException.class, () -> DjlBuffers.view(ctx(), buffer, manager), "closed");
    assertEquals(0, gpu.device(0).usedBytes());
  }

  private DeviceBuffer filled(Scope scope) {
    DeviceBuffer buffer = scope.allocate("w", 0, DType.F32, 2, 2);
    ctx().upload(buffer, VALUES);
    return buffer;
  }

  private void write(DeviceBuffer buffer, Runnable code) {
    DjlBuffers.run(ctx(), List.of(), List.of(buffer), code);
  }

  private float[] download(DeviceBuffer buffer) {
    float[] values = new float[(int) buffer.elements()];
    ctx().download(buffer, values);
    return values;
  }

  private Context ctx() {
    return pool.current(0);
  }
}
