package io.ctxpool;

import static io.ctxpool.Concurrently.failureOf;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.logging.Level;
import org.junit.jupiter.api.Test;

/** Failures of the driver, of the device and of the library itself. */
class FailureTest extends RuntimeFixture {
  @Test
  void aFaultAtEachStepOfCreationLosesNoSlotAndNoMemory() {
    int step = 1;
    while (failsCleanlyAt(step)) {
      step++;
    }
    assertTrue(step > 8, "only " + step + " steps were tried");
  }

  @Test
  void aPanicBecomesAnException() {
    assertFails(GpuException.class, Faults::panic, "panic: asked for by a test");
    assertWorks(gpu.basicPool(1).current());
  }

  @Test
  void aPoisonedDeviceFailsEveryCallerWaiterAndFutureAndIsLogged() {
    GpuRuntime two = open(hostDevices(2));
    try (Logs logs = new Logs()) {
      assertFatalForAll(
          two,
          ctx -> {
            Faults.hold(two.handle, "is_done");
            CompletableFuture<?> future = ctx.synchronizeAsync();
            Faults.poison(two.handle, 0);
            Faults.heal(two.handle);
            return future;
          });
      assertEquals(Level.SEVERE, logs.await("device 0 is poisoned").getLevel());
    }
    long calls = Faults.calls(two.handle, "map");
    assertFails(FatalDeviceException.class, () -> two.allocate("x", 0, DType.U8, 1), "new one");
    assertEquals(calls, Faults.calls(two.handle, "map"), "nothing is retried");

    Context survivor = two.basicPool(1).current();
    assertEquals(1, survivor.device().index());
    assertWorks(survivor);
  }

  @Test
  void theJvmExitsWithItsOwnCodeAfterAnInjectedStickyError() throws Exception {
    assertExitsAfter("injected");
  }

  @Test
  @NeedsGpu
  void aRealIllegalAccessIsFatalForAllAndTheJvmStillExits() throws Exception {
    assertMentions(assertExitsAfter("real"), "ILLEGAL_ADDRESS");
  }

  private static String assertExitsAfter(String fault) throws Exception {
    try (ChildJvm child = ChildJvm.of(Doomed.class).args(fault).start()) {
      return child.expectExit(7);
    }
  }

  /** Returns false once the work has fewer driver calls than {@code step}. */
  private boolean failsCleanlyAt(int step) {
    try (GpuRuntime runtime = open(oneDevice())) {
      ContextPool pool = runtime.limitedPool(1, 1);
      Faults.failNth(runtime.handle, step);
      try {
        createEverything(pool);
      } catch (GpuException e) {
        assertMentions(e.getMessage(), "injected fault");
      }
      Faults.heal(runtime.handle);
      assertEquals(1, pool.stats().idle(), "at step " + step);
      assertEquals(0, runtime.device(0).usedBytes(), "at step " + step);
      createEverything(pool);
      runtime.trim();
      assertEquals(0, Faults.mappedBytes(runtime.handle, 0), "at step " + step);
      return Faults.injected(runtime.handle) > 0;
    }
  }

  private static void createEverything(ContextPool pool) {
    try (Lease ctx = pool.acquire();
        DeviceBuffer named = ctx.device().allocate("w", DType.I32, 3);
        PinnedBuffer pinned = ctx.device().allocatePinned(12)) {
      ctx.zero(named);
      assertWorks(ctx);
    }
  }

  private interface Fault {
    /** Poisons device 0, and returns the future of work that was under way. */
    CompletableFuture<?> strike(Context ctx);
  }

  private static void assertFatalForAll(GpuRuntime runtime, Fault fault) {
    ContextPool pool =
        runtime.pool(PoolOptions.builder().limited(1, 1).affinity(Affinity.pinned(0)).build());
    try (Lease ctx = pool.acquire();
        DeviceBuffer buffer = ctx.device().allocate(DType.I32, 1)) {
      ctx.zero(buffer);
      CompletableFuture<?> parked = start("waiter", pool::acquire).outcome();
      CompletableFuture<?> queued = pool.acquireAsync();
      until("both have queued", () -> pool.stats().waiting() == 2);
      for (CompletableFuture<?> future : List.of(fault.strike(ctx), parked, queued)) {
        assertInstanceOf(FatalDeviceException.class, failureOf(future));
      }
      assertFails(FatalDeviceException.class, () -> ints(ctx, buffer), "poisoned");
      assertFails(FatalDeviceException.class, ctx::synchronize, "poisoned");
    }
    assertFails(FatalDeviceException.class, pool::acquire, "poisoned");
  }

  static final class Doomed {
    public static void main(String[] args) {
      GpuRuntime gpu = oneDevice().open(/* faulty= */ true);
      assertFatalForAll(
          gpu,
          ctx -> {
            if (args[0].equals("real")) {
              IllegalAccess.launch(gpu, ctx);
            } else {
              Faults.poison(gpu.handle, 0);
            }
            try {
              return ctx.synchronizeAsync();
            } catch (FatalDeviceException alreadyStruck) {
              return CompletableFuture.failedFuture(alreadyStruck);
            }
          });
      gpu.close();
      System.exit(7);
    }

    private Doomed() {}
  }
}
