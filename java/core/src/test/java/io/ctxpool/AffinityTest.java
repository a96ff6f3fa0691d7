package io.ctxpool;

import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Several devices: which one an owner gets, and which ones are touched. */
class AffinityTest extends RuntimeFixture {
  @BeforeEach
  void openThreeDevices() {
    gpu = open(hostDevices(3));
  }

  @Test
  void threadsGetDevicesInTurnAndKeepThem() throws Exception {
    ContextPool pool = pool(Affinity.roundRobin());
    for (int thread = 0; thread < 7; thread++) {
      int turn = thread % 3;
      assertEquals(
          List.of(turn, turn, turn),
          onThread(
              "thread-" + thread,
              () -> List.of(leased(pool), leased(pool), pool.current().device().index())));
    }
  }

  @Test
  void leastLoadedFillsTheEmptiestDevice() {
    ContextPool pool = pool(Affinity.leastLoaded());
    List<Lease> leases = new ArrayList<>();
    for (int device : new int[] {0, 0, 0, 2, 2}) {
      leases.add(pool.acquire(AcquireOptions.builder().freshOwner().device(device).build()));
    }
    assertEquals(1, leased(pool));
    for (int i = 0; i < 2; i++) {
      leases.add(pool.acquire(FRESH));
      assertEquals(1, leases.get(leases.size() - 1).device().index());
    }
    leases.subList(0, 3).forEach(Lease::close);
    assertEquals(0, leased(pool));
    leases.forEach(Lease::close);
  }

  @Test
  void anOwnerThatHoldsAContextStaysOnItsDevice() {
    for (Affinity affinity : List.of(Affinity.roundRobin(), Affinity.leastLoaded())) {
      ContextPool pool = pool(affinity);
      try (Lease outer = pool.acquire(ownedBy("task"));
          Lease inner = pool.acquire(ownedBy("task"))) {
        assertEquals(outer.streamHandle(), inner.streamHandle(), affinity.toString());
      }
    }
  }

  @Test
  void aPinnedPoolUsesOneDeviceUnlessAnotherIsNamed() throws Exception {
    ContextPool pool = pool(Affinity.pinned(2));
    assertEquals(2, leased(pool));
    assertEquals(2, onThread("other", () -> pool.current().device().index()));
    assertEquals(1, pool.current(1).device().index());
  }

  @Test
  void aThreadCanPinItself() {
    ContextPool pool = pool(Affinity.roundRobin());
    assertEquals(0, pool.current().device().index());
    pool.pin(2);
    assertEquals(2, pool.current().device().index());
    assertEquals(2, leased(pool));
    pool.releaseCurrent();
    assertEquals(0, pool.stats().active());
  }

  @Test
  void eachDeviceHasItsOwnContexts() {
    ContextPool pool = gpu.limitedPool(1, 1);
    AcquireOptions.Builder fresh = AcquireOptions.builder().freshOwner();
    try (Lease first = pool.acquire(fresh.device(0).build());
        Lease second = pool.acquire(fresh.device(1).build())) {
      assertTrue(pool.tryAcquire(fresh.device(1).build()).isEmpty());
      assertEquals(List.of(3, 2), List.of(pool.stats().total(), pool.stats().active()));
    }
  }

  @Test
  void anUnusedDeviceIsNeverOpened() {
    ContextPool pool = gpu.limitedPool(4, 4);
    assertArrayEquals(new int[0], Faults.openedDevices(gpu.handle));
    assertWorks(pool.current(1));
    gpu.devices().forEach(device -> assertEquals(0, device.usedBytes()));
    gpu.trim();
    assertArrayEquals(new int[] {1}, Faults.openedDevices(gpu.handle));
  }

  @Test
  void indicesRunOverTheSelectedDevices() {
    GpuRuntime some = open(hostDevices(4).devices(3, 1));
    assertEquals(List.of(0, 1), some.devices().stream().map(Device::index).toList());
    assertEquals(List.of(3, 1), some.devices().stream().map(Device::ordinal).toList());
  }

  @Test
  void reclaimedMemoryReturnsToTheDeviceThatItCameFrom() {
    try (Logs quiet = new Logs();
        DeviceBuffer kept = gpu.device(0).allocate(DType.U8, 1000)) {
      long mapped = Faults.mappedBytes(gpu.handle, 0);
      gpu.device(2).allocate(DType.U8, 1000);
      collectUntil("it is reclaimed", () -> gpu.leakedBuffers() == 1);
      gpu.trim();
      assertEquals(List.of(1000L, 0L, 0L), gpu.devices().stream().map(Device::usedBytes).toList());
      assertEquals(0, Faults.mappedBytes(gpu.handle, 2));
      assertEquals(mapped, Faults.mappedBytes(gpu.handle, 0));
    }
  }

  @Test
  void aCopyCrossesDevicesButAnUploadDoesNot() {
    ContextPool pool = gpu.basicPool(1);
    DeviceBuffer here = gpu.allocate("here", 0, DType.I32, MIB);
    DeviceBuffer there = gpu.allocate("there", 1, DType.I32, MIB);
    pool.current(0).upload(here, filled(MIB, 5));
    pool.current(0).copy(here, there);
    assertArrayEquals(filled(MIB, 5), ints(pool.current(1), there));
    assertFails(
        IllegalArgumentException.class,
        () -> pool.current(0).upload(there, new int[MIB]),
        "is on device 1",
        "context is on device 0");
  }

  private ContextPool pool(Affinity affinity) {
    return gpu.pool(PoolOptions.builder().limited(8, 8).affinity(affinity).build());
  }

  private static int leased(ContextPool pool) {
    try (Lease ctx = pool.acquire()) {
      return ctx.device().index();
    }
  }
}
