package io.ctxpool.djl;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeFalse;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.ndarray.types.SparseFormat;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.loss.Loss;
import io.ctxpool.Context;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Scope;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class DjlBuffersTest extends DjlFixture {
  private static final Class<IllegalArgumentException> REFUSED = IllegalArgumentException.class;

  @Test
  void buffersAndScopesLiveAsLongAsTheirManager() {
    NDManager outer = manager.newSubManager();
    NDManager inner = outer.newSubManager();
    Scope scope = DjlBuffers.attach(outer, gpu.scope("model"));
    DeviceBuffer named = scope.allocate("w", 0, DType.F32, 4);
    DeviceBuffer scratch = DjlBuffers.attach(inner, gpu.device(0).allocate(DType.F32, 4));
    DeviceBuffer copy = DjlBuffers.toBuffer(ctx(), inner.ones(new Shape(4)));
    DjlBuffers.attach(inner, gpu.device(0).allocate(DType.F32, 4)).close();
    assertEquals(3, gpu.device(0).memoryStats().buffers());

    inner.close();
    assertTrue(scratch.isClosed() && copy.isClosed());
    assertFalse(named.isClosed());
    manager.close();
    assertEquals(Map.of(), gpu.buffers());
    assertEquals(0, gpu.device(0).usedBytes());
  }

  @Test
  void aManagerThatTakesNothingMoreLeavesNothingBehind() {
    NDArray array = manager.ones(new Shape(4));
    manager.cap();
    assertFails(IllegalStateException.class, () -> DjlBuffers.toBuffer(ctx(), array), "capped");
    assertEquals(0, gpu.device(0).usedBytes());

    NDManager closed = NDManager.newBaseManager(device);
    closed.close();
    DeviceBuffer kept = gpu.allocate("w", 0, DType.F32, 4);
    assertFails(IllegalStateException.class, () -> DjlBuffers.attach(closed, kept), "closed");
    assertFalse(kept.isClosed());
  }

  @Test
  void aProductOfArraysMadeOnBuffersIsDjlsOwn() {
    NDArray a = manager.arange(6f).reshape(2, 3);
    NDArray b = manager.arange(12f).reshape(4, 3).transpose();
    int arrays = manager.getManagedArrays().size();
    DeviceBuffer c = gpu.allocate("c", 0, DType.F32, 2, 4);
    ctx().blas().gemm(DjlBuffers.toBuffer(ctx(), a), DjlBuffers.toBuffer(ctx(), b), c);

    assertEquals(arrays, manager.getManagedArrays().size());
    assertEquals(a.matMul(b), DjlBuffers.toArray(ctx(), c, manager));
  }

  @ParameterizedTest
  @CsvSource({
    "BOOLEAN,BOOL",
    "UINT8,U8",
    "INT8,I8",
    "INT32,I32",
    "INT64,I64",
    "FLOAT16,F16",
    "FLOAT32,F32",
    "FLOAT64,F64"
  })
  void eachTypeOfTheEngineGoesThereAndBack(DataType type, DType dtype) {
    if (type == DataType.INT8 || type == DataType.FLOAT16) {
      needsPyTorch();
    }
    NDArray array = manager.arange(6f).reshape(3, 2).toType(type, false);
    DeviceBuffer buffer = DjlBuffers.toBuffer(ctx(), array);
    assertEquals(dtype, buffer.dtype());
    assertArrayEquals(new long[] {3, 2}, buffer.shape());

    NDArray target = manager.zeros(new Shape(3, 2), type);
    DjlBuffers.copy(ctx(), buffer, target);
    NDArray made = DjlBuffers.toArray(ctx(), buffer, manager);
    ctx().zero(buffer);
    System.gc();
    assertEquals(type, made.getDataType());
    assertArrayEquals(array.toByteArray(), made.toByteArray());
    assertArrayEquals(array.toByteArray(), target.toByteArray());
  }

  @Test
  void scalarsAndEmptyArraysAreCopied() {
    NDArray scalar = manager.create(7f);
    assertEquals(scalar, thereAndBack(scalar));
    assertEquals(new Shape(0, 3), thereAndBack(manager.zeros(new Shape(0, 3))).getShape());
  }

  @Test
  void aSparseSourceIsCopiedDense() {
    needsPyTorch();
    NDArray dense = manager.eye(3);
    assertEquals(dense, thereAndBack(dense.toSparse(SparseFormat.COO)));
  }

  @Test
  void whatCannotBeCopiedIsRefusedWithItsCause() {
    needsPyTorch();
    DeviceBuffer w = gpu.allocate("w", 0, DType.F32, 2, 3);
    NDArray turned = manager.ones(new Shape(3, 2));
    NDArray whole = manager.ones(new Shape(2, 3), DataType.INT32);
    NDArray sparse = manager.ones(new Shape(2, 3)).toSparse(SparseFormat.COO);
    DeviceBuffer tiny = gpu.allocate("tiny", 0, DType.F8_E4M3, 2);

    assertFails(REFUSED, () -> DjlBuffers.copy(ctx(), turned, w), "F32[3, 2]");
    assertFails(REFUSED, () -> DjlBuffers.copy(ctx(), w, whole), "I32[2, 3]");
    assertFails(REFUSED, () -> DjlBuffers.copy(ctx(), w, sparse), "sparse");
    assertFails(REFUSED, () -> DjlBuffers.toArray(ctx(), tiny, manager), "F8_E4M3");
    assertFails(REFUSED, () -> DjlBuffers.toBuffer(ctx(), manager.create("a")), "cannot be copied");
    assertEquals(6, whole.sum().getLong());
  }

  @ParameterizedTest
  @CsvSource({"BF16", "I16", "U16", "U32", "U64"})
  void aTypeThatWouldAbortTheEngineIsRefused(DType dtype) {
    needsPyTorch();
    DeviceBuffer buffer = gpu.allocate("w", 0, dtype, 2);
    assertFails(REFUSED, () -> DjlBuffers.toArray(ctx(), buffer, manager), "PyTorch");
  }

  @Test
  void aCopyOnTheDeviceMayPassTwoGibibytes() {
    needsPyTorch();
    long size = (1L << 31) + 3;
    DeviceBuffer huge = gpu.allocate("huge", 0, DType.U8, size);
    ctx().upload(huge, size - 3, new byte[] {1, 2, 3}, 0, 3);
    NDArray array = DjlBuffers.toArray(ctx(), huge, manager);
    ctx().zero(huge.slice(size - 3, 3));
    DjlBuffers.copy(ctx(), array, huge);

    byte[] end = new byte[4];
    ctx().download(huge, size - 4, end, 0, 4);
    assertArrayEquals(new byte[] {0, 1, 2, 3}, end);
  }

  @Test
  void aCopyThroughTheHostWorksUpToTwoGibibytes() {
    assumeTrue(!isPyTorch || device.isGpu(), "needs a GPU, or another engine than PyTorch");
    NDManager onHost = manager.newSubManager(Device.cpu());
    NDArray array = onHost.arange(6f);
    assertEquals(array, DjlBuffers.toArray(ctx(), DjlBuffers.toBuffer(ctx(), array), onHost));

    DeviceBuffer huge = gpu.allocateUninitialized("huge", 0, DType.U8, 1L << 31);
    assertFails(REFUSED, () -> DjlBuffers.toArray(ctx(), huge, onHost), "2 GiB");
  }

  @Test
  void aCopyFillsASliceOrAParameterInPlace() {
    needsPyTorch();
    DeviceBuffer source = DjlBuffers.toBuffer(ctx(), manager.create(new float[] {1, 2}));
    NDArray whole = manager.zeros(new Shape(2, 2));
    DjlBuffers.copy(ctx(), source, whole.get(":, 1"));
    assertArrayEquals(new float[] {0, 1, 0, 2}, whole.toFloatArray());

    NDArray weight = manager.zeros(new Shape(2));
    weight.setRequiresGradient(true);
    try (GradientCollector collector = manager.getEngine().newGradientCollector()) {
      DjlBuffers.copy(ctx(), source, weight);
      collector.backward(weight.square().sum());
    }
    assertArrayEquals(new float[] {2, 4}, weight.getGradient().toFloatArray());

    NDArray broadcast = manager.zeros(new Shape(1)).broadcast(2);
    DjlBuffers.copy(ctx(), source, broadcast);
    assertArrayEquals(new float[] {1, 2}, broadcast.toFloatArray());
  }

  @Test
  void anotherEngineIsToldThatOnlyPyTorchSharesMemory() {
    assumeFalse(isPyTorch, "needs another engine than PyTorch");
    DeviceBuffer w = gpu.allocate("w", 0, DType.F32, 2);
    assertFails(REFUSED, () -> DjlBuffers.view(ctx(), w, manager), "toArray");
    assertFails(
        IllegalStateException.class,
        () -> DjlBuffers.run(ctx(), List.of(), List.of(w), () -> {}),
        "pytorch-engine");
    try (Model model = Model.newInstance("model")) {
      DefaultTrainingConfig config = new DefaultTrainingConfig(Loss.l2Loss());
      assertFails(
          REFUSED, () -> ScopedTrainer.open(gpu, pool, model, config), "CheckpointListener");
    }
  }

  /** These tests also run on MXNet, whose types and sparse formats differ. */
  private void needsPyTorch() {
    assumeTrue(isPyTorch, "needs the PyTorch engine");
  }

  private NDArray thereAndBack(NDArray array) {
    return DjlBuffers.toArray(ctx(), DjlBuffers.toBuffer(ctx(), array), manager);
  }

  private Context ctx() {
    return pool.current(0);
  }
}
