package io.ctxpool;

import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import io.ctxpool.Concurrently.Running;
import java.util.concurrent.atomic.AtomicReference;
import org.junit.jupiter.api.Test;

/** A close that races with use, with another close or with the collector. */
class CloseRaceTest extends RuntimeFixture {
  @Test
  void aBufferClosedUnderACallKeepsItsMemoryUntilTheCallEnds() throws Exception {
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer buffer = gpu.allocate("w", 0, DType.I32, 100);
    long address = buffer.address();
    ctx.upload(buffer, filled(100, 4));
    Running<int[]> reader = stuckReading(ctx, buffer);
    buffer.close();
    assertEquals(0, gpu.trim());
    assertNotEquals(address, gpu.allocate("w", 0, DType.I32, 100).address());
    Faults.heal(gpu.handle);
    assertArrayEquals(filled(100, 4), reader.join());
    assertEquals(400, gpu.device(0).usedBytes());
  }

  @Test
  void closingTheRuntimeWaitsForTheCallInFlightAndRefusesNewOnes() throws Exception {
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer buffer = gpu.allocate("w", 0, DType.I32, 100);
    ctx.upload(buffer, filled(100, 4));
    Running<int[]> reader = stuckReading(ctx, buffer);
    Running<Object> closer =
        start(
            "closer",
            () -> {
              gpu.close();
              return gpu;
            });
    until("the close has begun", buffer::isClosed);
    assertFails(IllegalStateException.class, () -> ctx.zero(buffer), "runtime is closed");
    assertEquals(0, Faults.calls(gpu.handle, "unmap"));
    assertFalse(closer.outcome().isDone());
    Faults.heal(gpu.handle);
    assertArrayEquals(filled(100, 4), reader.join());
    closer.join();
  }

  @Test
  void useAgainstCloseGivesTheRightValuesOrAnException() throws Exception {
    ContextPool pool = gpu.basicPool(4);
    AtomicReference<DeviceBuffer> shared = new AtomicReference<>(sevens(pool));
    inParallel(
        4,
        index -> {
          for (int round = 0; round < 300; round++) {
            DeviceBuffer buffer = shared.get();
            if (index < 2) {
              buffer.close();
              // Memory that was reused too early would show these zeros.
              gpu.device(0).allocate(DType.I32, 1000).close();
              shared.getAndSet(sevens(pool)).close();
            } else {
              tolerating(
                  () ->
                      assertArrayEquals(
                          filled(500, 7), ints(pool.current(), buffer.slice(1, 500))));
            }
          }
        });
    shared.get().close();
    assertEquals(0, gpu.device(0).usedBytes());
  }

  @Test
  void aLeaseClosedByManyThreadsComesBackOnce() throws Exception {
    ContextPool pool = gpu.limitedPool(3, 3);
    AtomicReference<Lease> shared = new AtomicReference<>(pool.acquire(FRESH));
    try (Lease bystander = pool.acquire(ownedBy("task"))) {
      inParallel(
          4,
          index -> {
            for (int round = 0; round < 500; round++) {
              tolerating(shared.get()::synchronize);
              shared.get().close();
              shared.getAndSet(pool.acquire(ownedBy("task"))).close();
            }
          });
      shared.get().close();
      try (Lease again = pool.acquire(ownedBy("task"))) {
        assertEquals(bystander.streamHandle(), again.streamHandle());
      }
    }
    assertEquals(0, pool.stats().active());
  }

  @Test
  void theCollectorTakesNothingFromUnderACall() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Logs quiet = new Logs()) {
      Faults.hold(gpu.handle, "copy");
      Running<int[]> reader =
          start("reader", () -> ints(pool.acquire(), gpu.device(0).allocate(DType.I32, 100)));
      until("it is in the driver", () -> Faults.calls(gpu.handle, "copy") > 0);
      MemoryPressure.collect();
      assertEquals(0, gpu.leakedBuffers() + pool.stats().reclaimed());
      Faults.heal(gpu.handle);
      assertArrayEquals(new int[100], reader.join());
      collectUntil("both are back", () -> gpu.leakedBuffers() + pool.stats().reclaimed() == 2);
    }
  }

  @Test
  void aRuntimeClosedUnderBusyThreadsAndTheCollectorGivesExceptionsAtWorst() throws Exception {
    try (Logs quiet = new Logs()) {
      for (int round = 0; round < 5; round++) {
        GpuRuntime runtime = open(oneDevice().memoryLimit(64L * MIB));
        ContextPool pool = runtime.limitedPool(2, 2);
        inParallel(
            6,
            index -> {
              if (index < 2) {
                until("work is under way", () -> pool.stats().acquired() > 20);
                if (index == 0) {
                  System.gc();
                }
                runtime.close();
              } else {
                assertFails(IllegalStateException.class, () -> workForEver(pool), "closed");
              }
            });
      }
    }
  }

  private static void workForEver(ContextPool pool) {
    while (true) {
      try (Lease ctx = pool.acquire();
          PinnedBuffer pinned = ctx.device().allocatePinned(400)) {
        assertWorks(ctx);
        ctx.uploadAsync(ctx.device().allocate(DType.I32, 100), pinned).join();
        pinned.asByteBuffer().putInt(1);
      }
    }
  }

  private Running<int[]> stuckReading(Context ctx, DeviceBuffer buffer) {
    long copies = Faults.calls(gpu.handle, "copy");
    Faults.hold(gpu.handle, "copy");
    Running<int[]> reader = start("reader", () -> ints(ctx, buffer));
    until("it is in the driver", () -> Faults.calls(gpu.handle, "copy") > copies);
    return reader;
  }

  private DeviceBuffer sevens(ContextPool pool) {
    DeviceBuffer buffer = gpu.device(0).allocateUninitialized(DType.I32, 1000);
    pool.current().upload(buffer, filled(1000, 7));
    return buffer;
  }

  private static void tolerating(Runnable use) {
    try {
      use.run();
    } catch (IllegalStateException e) {
      assertMentions(e.getMessage(), "closed");
    }
  }
}
