package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;

/** What needs no library. The blocks are tested in Rust, and through ONNX Runtime. */
class AllocatorTest extends RuntimeFixture {
  private final AtomicInteger teardowns = new AtomicInteger();

  private Scope evicted() {
    Scope scope = gpu.scope("model", ScopeOptions.builder().evictable(true).build());
    scope.allocate("w", 0, DType.U8, MIB);
    scope.evict();
    return scope;
  }

  @Test
  void aCallRunsInALeaseWithItsScopeAwakeAndThrowsAsItLikes() {
    Scope scope = evicted();
    ContextPool pool = gpu.limitedPool(1, 1);
    ScopeAllocator allocator = scope.allocator(0, teardowns::incrementAndGet);
    assertEquals(
        List.of(Residency.DEVICE, 1L),
        allocator.load(pool, 0, () -> List.of(scope.residency(), (long) pool.stats().active())));
    IOException own = new IOException();
    ScopeAllocator.Call<Object, IOException> fails =
        () -> {
          throw own;
        };
    assertSame(
        own,
        assertThrows(IOException.class, () -> allocator.run(pool, 1, List.of(), List.of(), fails)));
    assertFails(IllegalArgumentException.class, () -> allocator.load(pool, -1, () -> 0), "-1");
    assertEquals(0, pool.stats().active());
  }

  @Test
  void theLibrarySeesNoMoreThreadsThanWereInsideAtOnceAndTheyEndWithIt() throws Exception {
    ContextPool pool = gpu.limitedPool(2, 2);
    ScopeAllocator allocator = gpu.allocator(0, () -> {});
    Set<Thread> seen = ConcurrentHashMap.newKeySet();
    Runnable call = () -> allocator.load(pool, 0, () -> seen.add(Thread.currentThread()));
    List<Thread> callers = Stream.generate(() -> new Thread(call)).limit(64).toList();
    callers.forEach(Thread::start);
    for (Thread caller : callers) {
      caller.join();
    }
    assertEquals(64, pool.stats().acquired());
    assertTrue(!seen.isEmpty() && seen.size() <= 2, seen.toString());
    allocator.close();
    for (Thread thread : seen) {
      thread.join();
    }
  }

  @Test
  void closingASuspendedRuntimeRunsTheTeardown() {
    gpu.limitedPool(1, 1);
    gpu.allocate("w", 0, DType.U8, MIB);
    gpu.allocator(0, teardowns::incrementAndGet);
    gpu.suspend(SuspendLevel.MEMORY);
    gpu.close();
    assertEquals(1, teardowns.get());
  }

  @Test
  void aCallFromAnInteropBlockOnItsOwnContextIsRefused() {
    ContextPool pool = gpu.limitedPool(1, 1);
    ScopeAllocator allocator = gpu.allocator(0, () -> {});
    try (Lease ctx = pool.acquire()) {
      assertFails(
          IllegalStateException.class,
          () -> ctx.interop(List.of(), List.of(), block -> allocator.load(pool, 0, () -> 0)),
          "lent to an interop block");
    }
  }

  @Test
  void theTeardownRunsOnceAfterTheLastCall() {
    ContextPool pool = gpu.limitedPool(1, 1);
    ScopeAllocator allocator = gpu.allocator(0, teardowns::incrementAndGet);
    ScopeAllocator.Call<Integer, RuntimeException> closes =
        () -> {
          allocator.close();
          return teardowns.get();
        };
    assertEquals(0, allocator.load(pool, 0, closes));
    assertFails(IllegalStateException.class, () -> allocator.load(pool, 0, closes), "is closed");
    gpu.close();
    assertEquals(1, teardowns.get());
  }

  @Test
  void anInterruptedThreadStillTearsDown() {
    Scope scope = evicted();
    scope.allocator(0, teardowns::incrementAndGet);
    Thread.currentThread().interrupt();
    scope.close();
    assertTrue(Thread.interrupted());
    assertEquals(1, teardowns.get());
  }

  @Test
  void aRuntimeThatClosesUnderACallStillTearsDown() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    ScopeAllocator allocator = evicted().allocator(0, teardowns::incrementAndGet);
    CountDownLatch inside = new CountDownLatch(1);
    ScopeAllocator.Call<Boolean, InterruptedException> slow =
        () -> {
          inside.countDown();
          Thread.sleep(200);
          return true;
        };
    CompletableFuture<Boolean> call =
        CompletableFuture.supplyAsync(
            () -> assertDoesNotThrow(() -> allocator.load(pool, 0, slow)));
    inside.await();
    gpu.close();
    assertTrue(call.get());
    assertEquals(1, teardowns.get());
  }

  @Test
  void retainedMemoryOutlastsItsBuffer() {
    DeviceBuffer buffer = gpu.allocate("w", 0, DType.U8, MIB);
    RetainedMemory memory = buffer.slice(256, 1).retain();
    assertEquals(buffer.address() + 256, memory.address());
    buffer.close();
    assertEquals(MIB, gpu.device(0).usedBytes());
    assertFails(IllegalStateException.class, buffer::retain, "closed");
    memory.close();
    assertEquals(0, gpu.device(0).usedBytes());
    assertFails(IllegalStateException.class, memory::address, "closed");
  }
}
