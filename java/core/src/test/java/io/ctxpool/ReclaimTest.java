package io.ctxpool;

import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Concurrently.onThread;
import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.Concurrently.Running;
import java.lang.ref.WeakReference;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.concurrent.CountDownLatch;
import java.util.logging.Level;
import java.util.logging.LogRecord;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** What comes back when its holder dies or forgets it, and what does not. */
class ReclaimTest extends RuntimeFixture {
  @AutoClose private final Logs logs = new Logs();

  @Test
  void aDeadThreadsContextComesBackWithNoCollectionWhileTheThreadIsReferenced() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    long collections = fullCollections();
    Running<Context> dead = start("dead", pool::current);
    Context orphan = dead.join();
    try (Lease ctx = pool.tryAcquire().orElseThrow()) {
      assertFails(IllegalStateException.class, orphan::synchronize, "gone back");
    }
    assertEquals(1, pool.stats().reclaimed());
    assertEquals(collections, fullCollections());
    assertFalse(dead.thread().isAlive());
  }

  @Test
  void aWaiterGetsTheContextOfAThreadThatDiesLater() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    CountDownLatch die = new CountDownLatch(1);
    start(
        "holder",
        () -> {
          Context bound = pool.current();
          die.await();
          return bound;
        });
    until("it is bound", () -> pool.stats().active() == 1);
    Running<Context> waiter = start("waiter", pool::current);
    until("it has queued", () -> pool.stats().waiting() == 1);
    die.countDown();
    assertEquals(gpu.device(0), waiter.join().device());
  }

  @Test
  void deadThreadsContextsAreReusedBeforeThePoolGrows() throws Exception {
    for (ContextPool pool : Arrays.asList(gpu.limitedPool(1, 50), gpu.basicPool(50))) {
      for (int i = 0; i < 20; i++) {
        onThread("short-lived", pool::current);
      }
      assertEquals(1, pool.stats().total());
      assertEquals(20, pool.stats().reclaimed());
    }
  }

  @Test
  void manyMoreThreadsThanContextsBindOneAndDie() throws Exception {
    ContextPool pool = gpu.limitedPool(8, 8);
    inParallel(40, index -> assertWorks(pool.current()));
    assertEquals(40, pool.stats().reclaimed());
  }

  @Test
  void aLongWaitFindsALeakedLeaseWhichIsCountedAndLogged() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    onThread("forgetful", () -> pool.acquire().streamHandle());
    try (Lease ctx = pool.acquire(0, Duration.ofSeconds(30))) {
      assertEquals(1, pool.stats().reclaimed());
    }
    LogRecord record = logs.await("leaked lease");
    assertEquals(Level.WARNING, record.getLevel());
    assertMentions(record.getMessage(), "\"forgetful\"", "ctxpool.leakDetection");
    assertNull(record.getThrown());
  }

  @Test
  void aWaiterGetsPastOneLeakedLeaseAfterAnother() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    inParallel(3, index -> pool.acquire(0, Duration.ofSeconds(10)).streamHandle());
    assertTrue(pool.stats().reclaimed() >= 2);
  }

  @Test
  void aReservationGetsPastOneLeakedBufferAfterAnother() throws Exception {
    ContextPool pool = open(oneDevice().memoryLimit(10L * MIB)).limitedPool(1, 1);
    AcquireOptions most =
        AcquireOptions.builder().reserveBytes(8L * MIB).timeout(Duration.ofSeconds(10)).build();
    inParallel(
        6,
        index -> {
          try (Lease ctx = pool.acquire(most)) {
            ctx.zero(ctx.device().allocate(DType.U8, 8, MIB));
          }
        });
    assertEquals(6, pool.stats().acquired());
  }

  @Test
  void aCheckpointGetsPastALeakedLease(@TempDir Path directory) throws Exception {
    GpuRuntime runtime = open(oneDevice().set("cutTimeout", "5s"));
    ContextPool pool = runtime.limitedPool(1, 1);
    onThread("forgetful", () -> pool.acquire().streamHandle());
    runtime.checkpoint(directory);
    assertEquals(1, pool.stats().reclaimed());
  }

  @Test
  void aLeakedNestedLeaseComesBackAndLeavesTheOuterOne() {
    ContextPool pool = gpu.limitedPool(1, 1);
    try (Lease outer = pool.acquire()) {
      pool.acquire().close();
      pool.acquire();
      collectUntil("it is reclaimed", () -> pool.stats().reclaimed() > 0);
      assertWorks(outer);
    }
    until("the context is back", () -> pool.stats().idle() == 1);
    assertEquals(1, pool.stats().reclaimed());
  }

  @Test
  void anOwnersKeyIsNotKeptAfterItsLastLease() {
    ContextPool pool = gpu.limitedPool(1, 1);
    WeakReference<Object> key = leaseUnder(pool, new Object());
    collectUntil("the key is collected", () -> key.refersTo(null));
    assertEquals(0, pool.stats().reclaimed());
  }

  @Test
  void leakDetectionShowsTheStackOfTheAcquireAndOfTheAllocation() {
    GpuRuntime detecting = open(oneDevice().leakDetection(true));
    forgetToClose(detecting);
    collectUntil(
        "both are logged",
        () -> logs.find("leaked lease").isPresent() && logs.find("4000 bytes").isPresent());
    for (String report : new String[] {"leaked lease", "4000 bytes"}) {
      assertMentions(
          Arrays.toString(logs.await(report).getThrown().getStackTrace()), "forgetToClose");
    }
  }

  @Test
  void onlyAnAnonymousBufferWithNoViewLeftIsReclaimed() {
    Device device = gpu.device(0);
    Context ctx = gpu.basicPool(1).current();
    ctx.upload(device.allocate("named", DType.I32, 2), new int[] {1, 2});
    DeviceBuffer view = device.allocate(DType.I32, 100).slice(10, 2);
    ctx.upload(view, new int[] {3, 4});
    device.allocate(DType.U8, 5000).close();
    device.allocate(DType.U8, 7000).slice(0, 1);

    collectUntil("one is reclaimed", () -> gpu.leakedBuffers() > 0);
    assertEquals(8 + 400, device.usedBytes());
    assertArrayEquals(new int[] {1, 2}, ints(ctx, gpu.buffer("named")));
    assertArrayEquals(new int[] {3, 4}, ints(ctx, view));
    assertTrue(logs.await("7000 bytes").getMessage().contains("never closed"));
  }

  private static WeakReference<Object> leaseUnder(ContextPool pool, Object key) {
    pool.acquire(ownedBy(key)).close();
    return new WeakReference<>(key);
  }

  private static void forgetToClose(GpuRuntime runtime) {
    runtime.limitedPool(1, 1).acquire().zero(runtime.device(0).allocate(DType.F32, 1000));
  }
}
