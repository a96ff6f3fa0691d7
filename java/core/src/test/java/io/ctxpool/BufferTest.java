package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.junit.jupiter.api.Test;

/** Buffers, their types and their views. */
class BufferTest extends RuntimeFixture {
  @Test
  void everyTypeHasTheNativeTablesNameAndSizeAndNoneIsMissing() {
    for (DType dtype : DType.values()) {
      try (DeviceBuffer buffer = gpu.allocate("w", 0, dtype, 5)) {
        assertEquals(dtype, gpu.buffer("w").dtype());
        assertEquals(5L * dtype.sizeBytes(), gpu.device(0).usedBytes(), dtype.name());
        assertFails(
            IllegalArgumentException.class, () -> buffer.reshape(6), " " + dtype.name() + "[5]");
      }
    }
    assertFails(
        GpuException.class,
        () -> NativeBuffer.allocate(1, gpu.handle, 0, DType.values().length, new long[0], true),
        "unknown element type");
  }

  @Test
  void aBufferDescribesItselfAndKeepsItsOwnShape() {
    long[] shape = {2, 3};
    try (DeviceBuffer buffer = gpu.device(0).allocate(DType.F64, shape)) {
      shape[0] = 9;
      buffer.shape()[1] = 9;
      assertArrayEquals(new long[] {2, 3}, buffer.shape());
      assertEquals(48, buffer.sizeBytes());
      assertEquals(gpu.device(0), buffer.device());
      assertEquals(0, buffer.address() % 256);
      assertNull(buffer.name());
    }
  }

  @Test
  void reusedMemoryIsZeroedUnlessThatIsDeclined() {
    Context ctx = gpu.basicPool(1).current();
    long address;
    try (DeviceBuffer dirty = gpu.device(0).allocate(DType.I32, 1000)) {
      ctx.upload(dirty, filled(1000, -1));
      address = dirty.address();
    }
    long fills = Faults.calls(gpu.handle, "zero");
    gpu.device(0).allocateUninitialized(DType.I32, 1000).close();
    assertEquals(fills, Faults.calls(gpu.handle, "zero"));
    try (DeviceBuffer clean = gpu.device(0).allocate(DType.I32, 1000)) {
      assertEquals(address, clean.address());
      assertArrayEquals(new int[1000], ints(ctx, clean));
    }
  }

  @Test
  void aBufferMadeFromAClosedOneSharesNothingWithIt() {
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer old = gpu.device(0).allocateUninitialized(DType.U8, 24);
    long address = old.address();
    old.close();
    try (DeviceBuffer next = gpu.device(0).allocateUninitialized(DType.I32, 2, 4)) {
      assertEquals(address, next.address());
      assertEquals(32, gpu.device(0).usedBytes());
      assertFails(IllegalStateException.class, () -> ctx.zero(old), "closed");
      assertFails(IllegalArgumentException.class, () -> next.reshape(6), "I32[2, 4]");
      ctx.upload(next, filled(8, 3));
      assertArrayEquals(filled(4, 3), ints(ctx, next.slice(1, 1)));
    }
    gpu.device(0).allocateUninitialized(DType.U8, 24).close();
    GpuRuntime other = open(oneDevice());
    try (DeviceBuffer elsewhere = other.device(0).allocateUninitialized(DType.U8, 24)) {
      assertEquals(elsewhere.sizeBytes(), other.device(0).usedBytes());
      assertEquals(0, gpu.device(0).usedBytes());
    }
    other.close();
    assertFails(
        IllegalStateException.class,
        () -> other.device(0).allocateUninitialized(DType.U8, 24),
        "closed");
  }

  @Test
  void scalarsAndEmptyBuffersWork() {
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer scalar = gpu.allocate("scalar", 0, DType.I32);
    ctx.upload(scalar, new int[] {5});
    assertArrayEquals(new int[] {5}, ints(ctx, scalar));
    DeviceBuffer empty = gpu.allocate("empty", 0, DType.I32, 0, 7);
    ctx.upload(empty, new int[0]);
    ctx.zero(empty);
    ctx.copy(empty, scalar.reshape(1).slice(1, 0));
    assertArrayEquals(new int[0], ints(ctx, empty));
    assertEquals(4, gpu.device(0).usedBytes());
  }

  @Test
  void viewsShareTheirBasesMemory() {
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer base = gpu.allocate("w", 0, DType.I32, 4, 2);
    ctx.upload(base, new int[] {1, 2, 3, 4, 5, 6, 7, 8});
    DeviceBuffer rows = base.slice(1, 2);
    assertArrayEquals(new long[] {2, 2}, rows.shape());
    assertEquals(base.address() + 8, rows.address());
    ctx.zero(rows.reshape(4).slice(1, 2));
    ctx.copy(base.slice(0, 1), base.slice(3, 1));
    assertArrayEquals(new int[] {1, 2, 3, 0, 0, 6, 1, 2}, ints(ctx, base));
    assertEquals(32, gpu.device(0).usedBytes());
  }

  @Test
  void closingAViewEndsOnlyThatViewAndClosingTheBaseEndsAll() {
    DeviceBuffer base = gpu.allocate("w", 0, DType.I32, 4);
    DeviceBuffer view = base.slice(0, 2);
    DeviceBuffer viewOfView = view.reshape(2, 1);
    view.close();
    assertTrue(view.isClosed());
    assertFalse(base.isClosed() || viewOfView.isClosed());
    base.close();
    base.close();
    assertFails(IllegalStateException.class, viewOfView::address, "\"w\" is closed");
    assertEquals(0, gpu.device(0).usedBytes());
  }
}
