package io.ctxpool;

import static io.ctxpool.Concurrently.await;
import static io.ctxpool.Concurrently.failureOf;
import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.Concurrently.Running;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

/** Waiting for a context, or for the bytes that come with one. */
class WaitingTest extends RuntimeFixture {
  @Test
  void aTimeoutGivesTheCountsTheHoldersAndHowLongTheyHaveHeld() throws Exception {
    ContextPool pool = gpu.pool(PoolOptions.builder().name("serving").limited(2, 2).build());
    try (Lease first = onThread("hog-\u00e9", pool::acquire);
        Lease second = pool.acquire(ownedBy("task 7"))) {
      long start = System.nanoTime();
      String message =
          assertThrows(PoolTimeoutException.class, () -> pool.acquire(0, Duration.ofMillis(40)))
              .getMessage();
      assertTrue(System.nanoTime() - start >= 40_000_000, "it gave up early");
      assertMentions(message, "serving", "total=2, active=2, idle=0, waiting=0", "\"task 7\"");
      assertTrue(message.matches(".*\"hog-\u00e9\" on device 0 for \\d+\\.\\d s.*"), message);
    }
    assertEquals(1, pool.stats().timeouts());
    assertEquals(2, pool.stats().idle());
  }

  @Test
  void aWaiterIsParkedAndAnInterruptEndsItsWait() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease held = pool.acquire(ownedBy("hog"))) {
      Running<GpuException> waiter =
          start(
              "waiter",
              () -> {
                GpuException thrown = assertThrows(GpuException.class, pool::acquire);
                assertTrue(Thread.interrupted(), "the flag is still set");
                return thrown;
              });
      until("it is parked", () -> waiter.thread().getState() == Thread.State.TIMED_WAITING);
      waiter.thread().interrupt();
      assertInstanceOf(InterruptedException.class, waiter.join().getCause());
      assertMentions(waiter.join().getMessage(), "interrupted", "active=1", "\"hog\"");
      assertEquals(0, pool.stats().waiting());
    }
    assertEquals(1, pool.stats().idle());
  }

  @Test
  void waitersAreServedInOrderAndTheReleaserCannotJumpTheQueue() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    List<Integer> served = new CopyOnWriteArrayList<>();
    Lease held = pool.acquire();
    for (int i = 0; i < 12; i++) {
      int place = i;
      start(
          "waiter-" + place,
          () -> {
            try (Lease ctx = place % 3 == 0 ? await(pool.acquireAsync()) : pool.acquire()) {
              return served.add(place);
            }
          });
      until("it has queued", () -> pool.stats().waiting() == place + 1);
    }
    held.close();
    try (Lease again = pool.acquire()) {
      assertEquals(IntStream.range(0, 12).boxed().toList(), served);
    }
  }

  @Test
  void aCancelledAcquireLeavesTheQueueToTheNext() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    Lease held = await(pool.acquireAsync());
    CompletableFuture<Lease> cancelled = pool.acquireAsync();
    CompletableFuture<Lease> next = pool.acquireAsync();
    assertEquals(2, pool.stats().waiting());
    assertTrue(cancelled.cancel(false));
    assertEquals(1, pool.stats().waiting());
    held.close();
    try (Lease ctx = await(next)) {
      assertWorks(ctx);
    }
  }

  @Test
  void aCancelThatRacesWithTheGrantLosesNoContext() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    for (int round = 0; round < 300; round++) {
      Lease held = pool.acquire();
      CompletableFuture<Lease> future = pool.acquireAsync();
      held.close();
      for (int spin = 0; spin < round * 10; spin++) {
        Thread.onSpinWait();
      }
      if (!future.cancel(false)) {
        await(future).close();
      }
    }
    until("the context is back", () -> pool.stats().idle() == 1);
    assertEquals(0, pool.stats().reclaimed());
  }

  @Test
  void timeoutsThatRaceWithReleasesLoseNoContextAndShareNone() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    AtomicInteger holders = new AtomicInteger();
    AtomicInteger timeouts = new AtomicInteger();
    inParallel(
        4,
        index -> {
          for (int round = 0; round < 300; round++) {
            try (Lease ctx = pool.acquire(0, Duration.ofNanos(round * 200L))) {
              assertEquals(1, holders.incrementAndGet());
              ctx.synchronize();
              holders.decrementAndGet();
            } catch (PoolTimeoutException e) {
              timeouts.incrementAndGet();
            }
          }
        });
    PoolStats stats = pool.stats();
    assertEquals(List.of(1, 0), List.of(stats.idle(), stats.waiting()));
    assertEquals(1200 - timeouts.get(), stats.acquired());
  }

  @Test
  void anAsynchronousAcquireTimesOut() {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease held = pool.acquire()) {
      Throwable failure = failureOf(pool.acquireAsync(freshWithin(Duration.ofMillis(1))));
      assertInstanceOf(PoolTimeoutException.class, failure);
      assertEquals(0, pool.stats().waiting());
    }
  }

  @Test
  void closingThePoolWakesItsWaiters() {
    ContextPool pool = gpu.limitedPool(1, 1);
    assertWakesWaiters(pool, pool::close);
  }

  @Test
  void closingTheRuntimeWakesItsWaiters() {
    assertWakesWaiters(gpu.limitedPool(1, 1), gpu::close);
  }

  @Test
  void aReservationWaitsUntilItFitsAndIsNotOvertaken() throws Exception {
    GpuRuntime small = open(oneDevice().memoryLimit(10L * MIB));
    ContextPool pool = small.limitedPool(4, 4);
    Lease first = pool.acquire(reserving(6));
    assertTrue(small.limitedPool(1, 1).tryAcquire(reserving(6)).isEmpty(), "pools share a budget");
    CompletableFuture<Lease> large = pool.acquireAsync(reserving(6));
    CompletableFuture<Lease> little = pool.acquireAsync(reserving(1));
    assertEquals(2, pool.stats().waiting());
    first.close();
    await(large).close();
    await(little).close();
  }

  @Test
  void aReservationWaitsForBuffersToBeClosed() throws Exception {
    GpuRuntime small = open(oneDevice().memoryLimit(10L * MIB));
    ContextPool pool = small.limitedPool(1, 1);
    DeviceBuffer weights = small.device(0).allocate("weights", DType.U8, 8, MIB);
    AcquireOptions hasty =
        AcquireOptions.builder().reserveBytes(4L * MIB).timeout(Duration.ZERO).build();
    assertFails(PoolTimeoutException.class, () -> pool.acquire(hasty), "4 MiB", "8 MiB", "10 MiB");
    CompletableFuture<Lease> waiter = pool.acquireAsync(reserving(4));
    assertFalse(waiter.isDone());
    weights.close();
    await(waiter).close();
  }

  @Test
  void threadsThatReserveWhatTheyAllocateNeverRunOut() throws Exception {
    GpuRuntime small = open(oneDevice().memoryLimit(10L * MIB));
    ContextPool pool = small.limitedPool(16, 16);
    inParallel(
        16,
        index -> {
          for (int round = 0; round < 10; round++) {
            try (Lease ctx = pool.acquire(reserving(3));
                DeviceBuffer buffer = ctx.device().allocateUninitialized(DType.U8, 3, MIB)) {
              ctx.download(buffer, 0, new byte[1], 0, 1);
              assertTrue(small.device(0).usedBytes() <= 9L * MIB);
            }
          }
        });
  }

  @Test
  void anImpossibleReservationFailsAtOnce() {
    ContextPool pool = open(oneDevice().memoryLimit(10L * MIB)).limitedPool(1, 1);
    assertFails(
        OutOfDeviceMemoryException.class, () -> pool.acquire(reserving(11)), "11 MiB", "10 MiB");
    assertInstanceOf(OutOfDeviceMemoryException.class, failureOf(pool.acquireAsync(reserving(11))));
    pool.acquire(reserving(10)).close();
  }

  private static AcquireOptions reserving(long mebibytes) {
    return AcquireOptions.builder().freshOwner().reserveBytes(mebibytes * MIB).build();
  }

  private static void assertWakesWaiters(ContextPool pool, Runnable close) {
    try (Lease held = pool.acquire()) {
      List<CompletableFuture<? extends Context>> waiters = new ArrayList<>();
      waiters.add(start("leasing", pool::acquire).outcome());
      waiters.add(start("binding", pool::current).outcome());
      waiters.add(pool.acquireAsync());
      until("all have queued", () -> pool.stats().waiting() == 3);
      close.run();
      for (CompletableFuture<? extends Context> waiter : waiters) {
        Throwable failure = assertInstanceOf(IllegalStateException.class, failureOf(waiter));
        assertMentions(failure.getMessage(), "closed");
      }
    }
  }
}
