package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.time.Duration;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;

/** Overtaking and priorities. */
class CrowdTest extends RuntimeFixture {
  @Test
  void everyoneInACrowdThatOvertakesIsServedAndNoContextIsShared() throws Exception {
    ContextPool pool =
        gpu.pool(PoolOptions.builder().limited(2, 2).overtaking(Duration.ofMillis(1)).build());
    AtomicInteger inside = new AtomicInteger();
    Callable<Boolean> client =
        () -> {
          boolean isWithinBounds = true;
          for (int round = 0; round < 300; round++) {
            Lease lease = pool.acquire();
            isWithinBounds &= inside.incrementAndGet() <= 2;
            LockSupport.parkNanos(1);
            inside.decrementAndGet();
            lease.close();
          }
          return isWithinBounds;
        };
    ExecutorService threads = Executors.newFixedThreadPool(20);
    for (Future<Boolean> done : threads.invokeAll(Collections.nCopies(20, client))) {
      assertTrue(done.get());
    }
    threads.shutdown();
    assertEquals(6000, pool.stats().acquired());
    assertEquals(2, pool.stats().idle());
  }

  @Test
  void anInteractiveRequestPassesBatchWork() {
    ContextPool pool =
        gpu.pool(PoolOptions.builder().limited(1, 1).ageing(Duration.ofHours(1)).build());
    Lease holder = pool.acquire();
    CompletableFuture<Lease> batch = pool.acquireAsync(withPriority(-1));
    CompletableFuture<Lease> interactive = pool.acquireAsync(withPriority(1));
    holder.close();
    Lease first = interactive.join();
    assertFalse(batch.isDone());
    first.close();
    batch.join().close();
    assertFails(IllegalArgumentException.class, () -> pool.acquire(withPriority(9)), "-8 to 8");
  }

  private static AcquireOptions withPriority(int priority) {
    return AcquireOptions.builder().priority(priority).build();
  }
}
