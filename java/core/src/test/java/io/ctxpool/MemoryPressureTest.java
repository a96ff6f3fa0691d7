package io.ctxpool;

import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.Concurrently.Running;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import java.util.Optional;
import java.util.Random;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicReference;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;

/** The limit on a device's memory, and each rung of the ladder for when it runs out. */
class MemoryPressureTest extends RuntimeFixture {
  @AutoClose private final Logs logs = new Logs();

  @Test
  void theLimitIsExactAndItsExceptionGivesTheNumbers() {
    Device device = limitedTo(16).device(0);
    try (DeviceBuffer named = device.allocate("w", DType.U8, 10, MIB);
        DeviceBuffer anonymous = device.allocate(DType.U8, 6, MIB)) {
      assertFails(
          OutOfDeviceMemoryException.class,
          () -> device.allocate(DType.U8, 3),
          "no room for 3 B",
          "16 MiB in 2 live buffers (10 MiB named)",
          "the limit is 16 MiB");
    }
    device.allocate(DType.U8, 16, MIB).close();
  }

  @Test
  void eachDeviceHasALimitOfItsOwn() {
    GpuRuntime two = open(hostDevices(2).memoryLimit(MIB));
    two.allocate("a", 0, DType.U8, MIB);
    two.allocate("b", 1, DType.U8, MIB);
    assertFails(
        OutOfDeviceMemoryException.class, () -> two.allocate("c", 1, DType.U8, 1), "device 1");
  }

  @Test
  void codeThatClosesItsBuffersCausesNoCollection() {
    GpuRuntime small = limitedTo(16);
    Context ctx = small.basicPool(1).current();
    Random random = new Random(1);
    long collections = fullCollections();
    for (int i = 0; i < 200; i++) {
      int bytes = 256 * (1 + random.nextInt(8 * MIB / 256));
      try (DeviceBuffer named = small.allocateUninitialized("w", 0, DType.U8, 16 * MIB - bytes);
          DeviceBuffer anonymous = small.device(0).allocateUninitialized(DType.U8, bytes)) {
        ctx.zero(anonymous.slice(0, 1));
      }
    }
    assertEquals(collections, fullCollections());
    assertEquals(0, small.leakedBuffers());
  }

  @Test
  void aRequestThatCanNeverFitCausesNoCollection() {
    Device device = limitedTo(16).device(0);
    try (DeviceBuffer live = device.allocate(DType.U8, 1)) {
      long collections = fullCollections();
      assertThrows(OutOfDeviceMemoryException.class, () -> device.allocate(DType.U8, 17, MIB));
      assertEquals(collections, fullCollections());
    }
  }

  @Test
  void droppingTenTimesTheMemoryTakesABoundedNumberOfCollections() {
    long collections = fullCollections();
    Dropper.dropTenTimesTheLimit(limitedTo(16));
    assertTrue(fullCollections() - collections <= 10);
    assertMentions(logs.await("leaked buffer").getMessage(), "never closed");
  }

  @Test
  void droppingWorksWhereExplicitCollectionIsDisabled() throws Exception {
    String output = ChildJvm.of(Dropper.class).flags("-XX:+DisableExplicitGC").run();
    assertMentions(output, "reclaimed a leaked buffer");
  }

  @Test
  void sixtyFourThreadsUnderPressureShareOneCollection() throws Exception {
    GpuRuntime small = limitedTo(64);
    for (int i = 0; i < 64; i++) {
      small.device(0).allocateUninitialized(DType.U8, MIB);
    }
    List<DeviceBuffer> kept = new CopyOnWriteArrayList<>();
    long collections = fullCollections();
    inParallel(64, index -> kept.add(small.device(0).allocateUninitialized(DType.U8, MIB)));
    assertTrue(fullCollections() - collections <= 1, () -> fullCollections() - collections + "");
    assertEquals(64, small.leakedBuffers());
    kept.forEach(DeviceBuffer::close);
  }

  @Test
  void threadsThatAllDropTheirBuffersAllFindRoom() throws Exception {
    GpuRuntime small = limitedTo(64);
    inParallel(
        16,
        index -> {
          for (int i = 0; i < 40; i++) {
            small.device(0).allocateUninitialized(DType.U8, MIB);
          }
        });
    assertTrue(small.leakedBuffers() >= 16 * 40 - 64);
  }

  @Test
  void aReleaseNeverWaitsForAnAllocationThatIsStuck() throws Exception {
    DeviceBuffer anonymous = gpu.device(0).allocate(DType.U8, 100);
    DeviceBuffer named = gpu.allocate("w", 0, DType.U8, 100);
    Lease lease = gpu.limitedPool(1, 1).acquire();
    long maps = Faults.calls(gpu.handle, "map");
    Faults.hold(gpu.handle, "map");
    Running<DeviceBuffer> stuck =
        start("stuck", () -> gpu.allocateUninitialized("large", 0, DType.U8, 100, MIB));
    until("it is in the driver", () -> Faults.calls(gpu.handle, "map") > maps);
    anonymous.close();
    named.close();
    lease.close();
    assertEquals(0, gpu.device(0).usedBytes());
    assertFalse(stuck.outcome().isDone());
    Faults.heal(gpu.handle);
    stuck.join().close();
  }

  @Test
  void theListenerIsTheLastResortAndHoldsNoLock() {
    List<String> calls = new ArrayList<>();
    AtomicReference<GpuRuntime> runtime = new AtomicReference<>();
    MemoryPressureListener evict =
        (device, bytes) -> {
          calls.add(device + " needs " + bytes / MIB);
          try {
            onThread(
                "evictor",
                () -> {
                  runtime.get().scope("cache").close();
                  return runtime.get().getOrAllocate("note", 0, DType.U8, 1);
                });
          } catch (Exception e) {
            throw new AssertionError(e);
          }
        };
    runtime.set(open(oneDevice().memoryLimit(16L * MIB).onMemoryPressure(evict)));
    GpuRuntime small = runtime.get();
    small.scope("cache").allocate("entry", 0, DType.U8, 8, MIB);
    small.device(0).allocate(DType.U8, 8, MIB);

    small.allocate("a", 0, DType.U8, 6, MIB);
    assertEquals(List.of(), calls, "a collection was enough");
    small.allocate("b", 0, DType.U8, 7, MIB);
    assertEquals(List.of("0 needs 7"), calls);
    assertThrows(OutOfDeviceMemoryException.class, () -> small.allocate("c", 0, DType.U8, 9, MIB));
    assertEquals(List.of("0 needs 7", "0 needs 9"), calls);
  }

  @Test
  void theListenerIsAskedAgainWhileItFreesMemory() {
    Deque<DeviceBuffer> idle = new ArrayDeque<>();
    GpuRuntime runtime =
        open(
            oneDevice()
                .memoryLimit(200 * 1024)
                .onMemoryPressure((device, bytes) -> idle.remove().close()));
    while (idle.size() < 200) {
      idle.add(runtime.allocate("small" + idle.size(), 0, DType.U8, 1024));
    }
    runtime.allocate("large", 0, DType.U8, 150 * 1024);
    assertEquals(50, idle.size());
    runtime
        .limitedPool(1, 1)
        .acquire(AcquireOptions.builder().reserveBytes(20 * 1024).build())
        .close();
    assertEquals(30, idle.size());
  }

  @Test
  void theListenerIsAskedAgainWhileItFreesPinnedMemory() {
    Deque<PinnedBuffer> idle = new ArrayDeque<>();
    Device device =
        open(GpuRuntime.builder()
                .hostMemoryLimit(32L * MIB)
                .onMemoryPressure((index, bytes) -> idle.pop().close()))
            .device(0);
    while (idle.size() < 7) {
      idle.add(device.allocatePinned(4 * MIB));
    }
    device.allocatePinned(16 * MIB).close();
    assertEquals(4, idle.size());
  }

  @Test
  void evictingThroughTheListenerDoesNotCollectEachTimeThoughAFailureStillDoes() {
    Deque<Scope> models = new ArrayDeque<>();
    MemoryPressureListener evict =
        (device, bytes) -> Optional.ofNullable(models.poll()).ifPresent(Scope::close);
    GpuRuntime runtime = open(oneDevice().memoryLimit(9 * MIB / 2).onMemoryPressure(evict));
    try (DeviceBuffer request = runtime.device(0).allocate(DType.U8, MIB / 4)) {
      long before = fullCollections();
      for (int i = 0; i < 24; i++) {
        runtime.scope("m" + i).allocate("w", 0, DType.U8, MIB);
        models.add(runtime.scope("m" + i));
      }
      long evicting = fullCollections();
      assertTrue(evicting - before <= 4, evicting - before + " collections for 20 evictions");
      assertThrows(
          OutOfDeviceMemoryException.class,
          () -> runtime.device(0).allocate(DType.U8, 9 * MIB / 2));
      assertEquals(List.of(evicting + 1, 0L), List.of(fullCollections(), (long) models.size()));
    }
  }

  @Test
  void aListenerThatRunsOutItselfIsNotCalledAgain() {
    AtomicReference<Device> device = new AtomicReference<>();
    MemoryPressureListener greedy = (index, bytes) -> device.get().allocate(DType.U8, 777);
    device.set(open(oneDevice().memoryLimit(MIB).onMemoryPressure(greedy)).device(0));
    device.get().allocate("all", DType.U8, MIB);
    assertFails(
        OutOfDeviceMemoryException.class, () -> device.get().allocate(DType.U8, 1), "777 B");
  }

  @Test
  void trimGivesFreedMemoryBackAndKeepsWhatIsLive() {
    Device device = gpu.device(0);
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer live = device.allocate("live", DType.I32, 1);
    ctx.upload(live, new int[] {42});
    long free = device.freeBytes();
    long mapped = device.memoryStats().mappedBytes();
    device.allocateUninitialized(DType.U8, 256, MIB).close();
    assertEquals(mapped + 256 * MIB, device.memoryStats().mappedBytes());

    assertEquals(256 * MIB, gpu.trim());
    assertEquals(mapped, Faults.mappedBytes(gpu.handle, 0));
    assertTrue(device.freeBytes() > free - 32 * MIB);
    assertEquals(0, gpu.trim());
    assertEquals(42, ints(ctx, live)[0]);
  }

  private GpuRuntime limitedTo(long mebibytes) {
    return open(oneDevice().memoryLimit(mebibytes * MIB));
  }

  static final class Dropper {
    public static void main(String[] args) {
      try (GpuRuntime gpu = hostDevices(1).memoryLimit(16L * MIB).open()) {
        dropTenTimesTheLimit(gpu);
      }
    }

    static void dropTenTimesTheLimit(GpuRuntime gpu) {
      for (int i = 0; i < 160; i++) {
        gpu.device(0).allocateUninitialized(DType.U8, MIB);
      }
      assertTrue(gpu.leakedBuffers() >= 160 - 16);
    }

    private Dropper() {}
  }
}
