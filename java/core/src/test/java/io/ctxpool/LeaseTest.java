package io.ctxpool;

import static io.ctxpool.Concurrently.await;
import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertNotSame;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CyclicBarrier;
import org.junit.jupiter.api.Test;

/** Who gets which context from each kind of pool, by lease or by binding. */
class LeaseTest extends RuntimeFixture {
  @Test
  void aLimitedPoolGrowsInStepsToItsMaximum() {
    ContextPool pool = gpu.pool(PoolOptions.builder().build());
    List<Lease> leases = new ArrayList<>();
    List<Integer> totals = new ArrayList<>();
    for (int i = 0; i < 96; i++) {
      leases.add(pool.acquire(FRESH));
      totals.add(pool.stats().total());
    }
    assertEquals(List.of(32, 48, 64, 80, 96), totals.stream().distinct().toList());
    assertTrue(pool.tryAcquire().isEmpty());
    leases.forEach(Lease::close);
    assertEquals(96, pool.stats().idle());
  }

  @Test
  void eachLeaseOnAContextKnowsWhetherItIsClosed() {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease outer = pool.acquire()) {
      Lease inner = pool.acquire();
      assertFalse(inner.isClosed());
      inner.close();
      assertTrue(inner.isClosed());
      assertFalse(outer.isClosed());
    }
  }

  @Test
  void aBasicPoolMakesAContextForEachOwnerThenSharesAndNeverWaits() {
    ContextPool pool = gpu.basicPool(3);
    assertEquals(0, pool.stats().total());
    List<Lease> leases = new ArrayList<>();
    for (int owners = 1; owners <= 10; owners++) {
      leases.add(pool.acquire(freshWithin(Duration.ZERO)));
      assertEquals(
          Math.min(owners, 3), leases.stream().map(Lease::streamHandle).distinct().count());
    }
    leases.forEach(Lease::close);
    assertEquals(3, pool.stats().idle());
  }

  @Test
  void threadsThatShareAContextDoNotDisturbEachOther() throws Exception {
    ContextPool pool = gpu.basicPool(2);
    inParallel(
        16,
        index -> {
          try (DeviceBuffer buffer = gpu.device(0).allocate(DType.I32, 100)) {
            for (int value = index; value < 400; value += 16) {
              pool.current().upload(buffer, filled(100, value));
              assertEquals(value, ints(pool.current(), buffer)[99]);
            }
          }
        });
  }

  @Test
  void fiveHundredLiveThreadsShareEightContextsAndAllFinish() throws Exception {
    ContextPool pool = gpu.limitedPool(8, 8);
    Set<Long> inUse = ConcurrentHashMap.newKeySet();
    CyclicBarrier allDone = new CyclicBarrier(500);
    inParallel(
        500,
        index -> {
          try (Lease ctx = pool.acquire()) {
            assertTrue(inUse.add(ctx.streamHandle()), "two owners have one context");
            assertWorks(ctx);
            inUse.remove(ctx.streamHandle());
          } finally {
            allDone.await();
          }
        });
    assertEquals(500, pool.stats().acquired());
    assertEquals(8, pool.stats().idle());
  }

  @Test
  void aNestedAcquireReturnsAtOnceAndTheLastCloseGivesTheContextBack() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    Lease outer = pool.acquire();
    var waiter = pool.acquireAsync();
    Lease inner = pool.acquire(0, Duration.ZERO);
    assertEquals(outer.streamHandle(), inner.streamHandle());
    outer.close();
    outer.close();
    assertWorks(inner);
    assertFalse(waiter.isDone());
    inner.close();
    await(waiter).close();
  }

  @Test
  void aHelperThreadUsesItsTasksOnlyContext() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease task = pool.acquire(ownedBy(List.of("task", 7)))) {
      long helpers =
          onThread(
              "helper",
              () -> {
                assertWorks(task);
                assertTrue(pool.tryAcquire(ownedBy(List.of("task", 8))).isEmpty());
                try (Lease own = pool.tryAcquire(ownedBy(List.of("task", 7))).orElseThrow()) {
                  return own.streamHandle();
                }
              });
      assertEquals(task.streamHandle(), helpers);
      assertTrue(pool.tryAcquire().isEmpty(), "the thread is not the task");
    }
    assertEquals(0, pool.stats().active());
  }

  @Test
  void aFreshOwnerGetsAnotherContext() {
    ContextPool pool = gpu.limitedPool(2, 2);
    try (Lease first = pool.acquire();
        Lease second = pool.acquire(FRESH)) {
      assertNotEquals(first.streamHandle(), second.streamHandle());
    }
  }

  @Test
  void aLeaseOutlivesTheThreadThatAcquiredIt() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease passedOn = onThread("acquirer", pool::acquire)) {
      assertTrue(pool.tryAcquire().isEmpty());
      assertEquals(0, pool.stats().reclaimed());
      assertWorks(passedOn);
    }
    assertEquals(1, pool.stats().idle());
  }

  @Test
  void aClosedLeaseCannotTouchItsContextsNextHolder() {
    ContextPool pool = gpu.limitedPool(1, 1);
    Lease old = pool.acquire();
    old.close();
    try (Lease next = pool.acquire()) {
      old.close();
      assertFails(IllegalStateException.class, old::synchronize, "gone back");
      assertWorks(next);
    }
  }

  @Test
  void acquireAndCloseMakeNoDriverCall() {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease ctx = pool.acquire()) {
      assertWorks(ctx);
    }
    long before = Faults.calls(gpu.handle, null);
    for (int i = 0; i < 100; i++) {
      pool.acquire().close();
      pool.acquire(FRESH).close();
    }
    assertEquals(before, Faults.calls(gpu.handle, null));
  }

  @Test
  void aBoundContextStaysUntilItIsReleased() {
    ContextPool pool = gpu.limitedPool(1, 1);
    Context bound = pool.current();
    assertSame(bound, pool.current());
    assertSame(bound, pool.current(0));
    try (Lease lease = pool.acquire(0, Duration.ZERO)) {
      assertEquals(bound.streamHandle(), lease.streamHandle());
    }
    assertWorks(bound);
    assertTrue(pool.tryAcquire(FRESH).isEmpty());

    pool.releaseCurrent();
    pool.releaseCurrent();
    assertEquals(1, pool.stats().idle());
    assertFails(IllegalStateException.class, bound::synchronize, "gone back");
    assertNotSame(bound, pool.current());
    assertWorks(pool.current());
  }

  @Test
  void idleContextsAreTrimmedAndThePoolShrinksToItsSize() {
    ContextPool pool =
        gpu.pool(PoolOptions.builder().limited(1, 4).idleTimeout(Duration.ofMillis(50)).build());
    List<Lease> leases = List.of(pool.acquire(FRESH), pool.acquire(FRESH), pool.acquire(FRESH));
    assertEquals(3, leases.stream().map(Lease::streamHandle).distinct().count());
    leases.forEach(Lease::close);
    until("the pool has shrunk", () -> pool.stats().total() == 1);
    until("the streams are freed", () -> Faults.calls(gpu.handle, "destroy_stream") == 3);
    assertWorks(pool.current());
  }

  @Test
  void closingAPoolEndsItsBindingsButLetsOpenLeasesFinish() {
    ContextPool pool = gpu.limitedPool(2, 2);
    Context bound = pool.current();
    try (Lease open = pool.acquire(FRESH)) {
      pool.close();
      pool.close();
      assertWorks(open);
      assertEquals(1, pool.stats().active());
      assertFails(IllegalStateException.class, bound::synchronize, "closed");
      assertFails(IllegalStateException.class, pool::acquire, "closed");
    }
    assertEquals(0, pool.stats().total());
    assertFails(IllegalStateException.class, pool::current, "closed");
    assertFails(IllegalStateException.class, pool::tryAcquire, "closed");
    assertMentions(pool.dump(), "closed");
  }
}
