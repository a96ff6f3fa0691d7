package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.ByteBuffer;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.Set;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** Each kind of bad input gets an exception that names the cause, and changes nothing. */
class BadInputTest extends RuntimeFixture {
  private static final int[] CONTENT = {1, 2, 3, 4, 5, 6};

  private Device device;
  private ContextPool pool;
  private Lease ctx;
  private DeviceBuffer w;

  @BeforeEach
  void fillABuffer() {
    device = gpu.device(0);
    pool = gpu.limitedPool(2, 2);
    ctx = pool.acquire(FRESH);
    w = device.allocate("w", DType.I32, 3, 2);
    ctx.upload(w, CONTENT);
  }

  @AfterEach
  void nothingWasLostAndTheRuntimeWorks() {
    assertArrayEquals(CONTENT, ints(ctx, w));
    assertEquals(Set.of("w"), gpu.buffers().keySet());
    assertEquals(24, device.usedBytes());
    try (Lease other = pool.tryAcquire(FRESH).orElseThrow()) {
      assertWorks(other);
    }
  }

  @Test
  void aWrongShapeIsRefused() {
    refused(() -> device.allocate(DType.F32, 2, -1), "[2, -1]", "negative");
    refused(() -> device.allocate("x", DType.F32, new long[33]), "32 dimensions");
    refused(() -> ctx.upload(w, new int[5]), "holds 6 int values, not 5");
    refused(() -> ctx.download(w, new int[7]), "holds 6 int values, not 7");
    refused(() -> ctx.upload(w, ByteBuffer.allocateDirect(25)), "holds 24", "not 25");
    refused(() -> w.reshape(4, 2), "[4, 2]", "6 elements");
    refused(() -> w.slice(0, 1).reshape(2).slice(0, 1).reshape().slice(0, 1), "scalar");
    refused(() -> ctx.copy(w.slice(0, 1), w.slice(1, 2)), "I32[1, 2]", "I32[2, 2]");
    refused(() -> ctx.copy(w.slice(0, 2), w.slice(1, 2)), "overlap");
  }

  @Test
  void aWrongTypeIsRefused() {
    refused(() -> ctx.upload(w, new float[6]), "float", "I32");
    refused(() -> ctx.download(w, new long[3]), "long", "I32");
    refused(() -> ctx.download(w, ByteBuffer.allocateDirect(24).asReadOnlyBuffer()), "read-only");
    try (DeviceBuffer floats = device.allocate(DType.F32, 3, 2)) {
      refused(() -> ctx.copy(floats, w), "F32", "I32");
    }
  }

  @Test
  void aWrongDeviceIsRefused() {
    for (int index : new int[] {1, -1, Integer.MAX_VALUE}) {
      String named = Integer.toString(index);
      refused(() -> gpu.device(index), "device", named);
      refused(() -> gpu.allocate("x", index, DType.F32, 1), "device", named);
      refused(() -> pool.acquire(index), "device", named);
      refused(() -> pool.current(index), "device", named);
      refused(() -> pool.pin(index), "device", named);
      AcquireOptions options = AcquireOptions.builder().device(index).build();
      refused(() -> pool.tryAcquire(options), "device", named);
      refused(() -> pool.acquireAsync(options), "device", named);
      refused(() -> pool(PoolOptions.builder().affinity(Affinity.pinned(index))), named);
    }
  }

  @Test
  void aWrongRangeIsRefused() {
    int[] four = new int[4];
    refused(() -> ctx.upload(w, 3, four, 0, 4), "offset 3", "out of range");
    refused(() -> ctx.upload(w, Long.MAX_VALUE, four, 0, 4), "out of range");
    refused(() -> ctx.upload(w, -1, four, 0, 1), "offset", "-1");
    refused(() -> ctx.upload(w, 0, four, 2, 3), "array of 4");
    refused(() -> ctx.download(w, 0, four, -1, 1), "index", "-1");
    refused(() -> ctx.download(w, 0, four, 0, -1), "length", "-1");
    refused(() -> ctx.download(w, 0, four, Integer.MAX_VALUE, Integer.MAX_VALUE), "array of 4");
    refused(() -> w.slice(2, 2), "2 rows from row 2");
    refused(() -> w.slice(-1, 1), "-1");
    refused(() -> w.slice(Long.MAX_VALUE, Long.MAX_VALUE), "out of range");
    try (PinnedBuffer pinned = device.allocatePinned(24)) {
      refused(() -> ctx.uploadAsync(w, pinned, 1), "pinned buffer of 24 bytes");
      refused(() -> ctx.downloadAsync(w, pinned, -1), "-1");
      refused(() -> pinned.asByteBuffer(20, 5), "out of range");
      refused(() -> pinned.asByteBuffer(0, -1), "-1");
    }
  }

  @Test
  void aSizeThatOverflowsOrCannotFitIsRefused() {
    refused(() -> device.allocate(DType.F32, 1L << 32, 1L << 32), "overflows");
    refused(() -> device.allocate("x", DType.F64, Long.MAX_VALUE), "overflows");
    refused(() -> w.reshape(1L << 62, 4, 6), "overflows");
    refused(() -> device.allocatePinned(-1), "-1");
    for (long bytes : new long[] {1L << 50, Long.MAX_VALUE}) {
      assertFails(OutOfDeviceMemoryException.class, () -> device.allocate(DType.U8, bytes), "iB");
      assertFails(OutOfDeviceMemoryException.class, () -> device.allocatePinned(bytes), "iB");
    }
  }

  @Test
  void aBadNameIsRefused() {
    refused(() -> device.allocate("w", DType.F32, 1), "taken", "\"w\" I32[3, 2]");
    refused(() -> gpu.buffer("missing"), "\"missing\"");
    refused(() -> device.allocate("", DType.F32, 1), "empty");
    refused(() -> gpu.scope(""), "empty");
    refused(() -> device.allocate("x".repeat(5000), DType.F32, 1), "4096", "5000");
    refused(() -> device.allocate("\ud83d", DType.F32, 1), "surrogate");
  }

  @Test
  void badPoolAndAcquireOptionsAreRefused() {
    refused(() -> gpu.limitedPool(3, 2), "3", "2");
    refused(() -> gpu.limitedPool(-1, 2), "-1");
    refused(() -> gpu.limitedPool(0, Integer.MAX_VALUE), "4096");
    refused(() -> gpu.basicPool(0), "not 0");
    refused(() -> pool(PoolOptions.builder().growth(0)), "growth");
    refused(() -> pool.acquire(0, Duration.ofSeconds(-1)), "negative");
    refused(() -> pool.acquire(AcquireOptions.builder().reserveBytes(-1).build()), "-1");
    refused(() -> pool.acquireAsync(ownedBy("task")), "fresh owner");
    pool.acquire(0, ChronoUnit.FOREVER.getDuration()).close();
  }

  @Test
  void nullIsRefused() {
    List<Executable> calls =
        List.of(
            () -> device.allocate((String) null, DType.F32, 1),
            () -> device.allocate((DType) null, 1),
            () -> device.allocate(DType.F32, (long[]) null),
            () -> gpu.buffer(null),
            () -> gpu.scope(null),
            () -> ctx.upload(null, CONTENT),
            () -> ctx.upload(w, (int[]) null),
            () -> ctx.upload(w, 0, (int[]) null, 0, 1),
            () -> ctx.download(w, 0, (byte[]) null, 0, 0),
            () -> ctx.download(w, (ByteBuffer) null),
            () -> ctx.uploadAsync(w, null),
            () -> ctx.copy(w, null),
            () -> pool.acquire(0, null));
    calls.forEach(call -> assertThrows(NullPointerException.class, call));
  }

  @Test
  void whatBelongsToAnotherRuntimeIsRefused() {
    GpuRuntime other = open(hostDevices(1));
    DeviceBuffer foreign = other.allocate("w", 0, DType.I32, 6);
    refused(() -> ctx.copy(foreign, w), "another runtime");
    refused(() -> ctx.zero(foreign), "another runtime");
    refused(() -> pool.acquire(AcquireOptions.builder().scope(other).build()), "another runtime");
    try (PinnedBuffer pinned = other.device(0).allocatePinned(24)) {
      refused(() -> ctx.uploadAsync(w, pinned), "another runtime");
    }
  }

  @Test
  void aClosedObjectIsRefused() {
    Scope scope = gpu.scope("gone");
    DeviceBuffer buffer = scope.allocate("x", 0, DType.I32, 6);
    PinnedBuffer pinned = device.allocatePinned(24);
    scope.close();
    pinned.close();
    closed(() -> ctx.copy(buffer, w));
    closed(() -> ctx.upload(buffer, CONTENT));
    closed(() -> buffer.slice(0, 1));
    closed(() -> ctx.uploadAsync(w, pinned));
    closed(() -> scope.allocate("y", 0, DType.I32, 1));
    closed(() -> pool.acquire(AcquireOptions.builder().scope(scope).build()));
  }

  @Test
  void everythingOfAClosedRuntimeIsRefusedAndCanStillBeClosed() throws Exception {
    GpuRuntime other = open(oneDevice());
    Scope scope = other.scope("a");
    ContextPool itsPool = other.limitedPool(2, 2);
    Lease lease = itsPool.acquire();
    Context bound = itsPool.current();
    DeviceBuffer buffer = other.device(0).allocate(DType.I32, 1);
    PinnedBuffer pinned = other.device(0).allocatePinned(4);
    other.close();
    assertTrue(buffer.isClosed());
    List.<Executable>of(
            () -> other.allocate("x", 0, DType.I32, 1),
            () -> other.device(0).allocate(DType.I32, 1),
            () -> other.basicPool(1),
            () -> lease.zero(buffer),
            other::buffers,
            other::trim,
            scope::buffers,
            itsPool::acquire,
            itsPool::current,
            bound::synchronize,
            buffer::address,
            pinned::asByteBuffer)
        .forEach(BadInputTest::closed);
    for (AutoCloseable each : List.of(lease, buffer, pinned, scope, itsPool, other)) {
      each.close();
    }
  }

  private void pool(PoolOptions.Builder options) {
    gpu.pool(options.build()).close();
  }

  private static void refused(Executable call, String... cause) {
    assertFails(IllegalArgumentException.class, call, cause);
  }

  private static void closed(Executable call) {
    assertFails(IllegalStateException.class, call, "closed");
  }
}
