package io.ctxpool;

import static io.ctxpool.Concurrently.await;
import static io.ctxpool.Concurrently.collectUntil;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.ByteBuffer;
import java.nio.IntBuffer;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import org.junit.jupiter.api.Test;

/** Pinned memory, asynchronous copies and their futures. */
class PinnedBufferTest extends RuntimeFixture {
  @Test
  void asynchronousCopiesGoThroughADirectView() throws Exception {
    DeviceBuffer buffer = gpu.allocate("w", 0, DType.I32, 2);
    try (PinnedBuffer pinned = gpu.device(0).allocatePinned(24);
        Lease ctx = gpu.limitedPool(1, 1).acquire()) {
      ByteBuffer view = pinned.asByteBuffer();
      assertTrue(view.isDirect());
      view.putInt(4, 5).putInt(8, 6);
      CompletableFuture<?> sent = ctx.uploadAsync(buffer, pinned, 4);
      assertArrayEquals(new int[] {5, 6}, ints(ctx, buffer));
      await(sent);
      ctx.zero(buffer.slice(0, 1));
      await(ctx.downloadAsync(buffer, pinned, 16));
      assertEquals(IntBuffer.wrap(new int[] {0, 5, 6, 0, 0, 6}), view.asIntBuffer());
      assertEquals(6, pinned.asByteBuffer(20, 4).getInt());
    }
  }

  @Test
  void aViewKeptAfterCloseIsSafeToTouch() {
    PinnedBuffer pinned = gpu.device(0).allocatePinned(4L * MIB);
    IntBuffer view = pinned.asByteBuffer().slice(MIB, MIB).asIntBuffer();
    pinned.close();
    pinned.close();
    assertFails(IllegalStateException.class, pinned::asByteBuffer, "closed");
    until("it is unpinned", () -> Faults.calls(gpu.handle, "unpin") == 1);
    MemoryPressure.collect();
    assertEquals(7, view.put(1000, 7).get(1000));
    gpu.close();
    MemoryPressure.collect();
    assertEquals(8, view.put(200_000, 8).get(200_000));
  }

  @Test
  void aViewKeepsAForgottenBufferAndItsContentUntilItIsDroppedToo() {
    try (Logs quiet = new Logs()) {
      ByteBuffer[] view = {gpu.device(0).allocatePinned(100).asByteBuffer().putInt(0, 42)};
      MemoryPressure.collect();
      gpu.trim();
      assertEquals(42, view[0].getInt(0));
      assertEquals(0, Faults.calls(gpu.handle, "unpin"));
      view[0] = null;
      collectUntil("it is unpinned", () -> Faults.calls(gpu.handle, "unpin") == 1);
      assertEquals(1, gpu.leakedBuffers());
    }
  }

  @Test
  void closingPinnedMemoryDoesNotCutItsCopyShort() throws Exception {
    Context ctx = gpu.basicPool(1).current();
    DeviceBuffer buffer = gpu.allocate("w", 0, DType.I32, 4, MIB);
    PinnedBuffer pinned = gpu.device(0).allocatePinned(buffer.sizeBytes());
    pinned.asByteBuffer().asIntBuffer().put(filled(4 * MIB, 3));
    CompletableFuture<?> sent = ctx.uploadAsync(buffer, pinned);
    pinned.close();
    gpu.trim();
    await(sent);
    assertArrayEquals(filled(4 * MIB, 3), ints(ctx, buffer));
  }

  @Test
  void aFutureOutlastsItsLeaseAndBlocksNoThreadInTheDriver() throws Exception {
    DeviceBuffer buffer = gpu.allocate("w", 0, DType.U8, 100);
    CompletableFuture<?> done;
    try (Lease ctx = gpu.limitedPool(1, 1).acquire()) {
      ctx.zero(buffer);
      Faults.hold(gpu.handle, "is_done");
      done = ctx.synchronizeAsync();
    }
    assertFalse(done.isDone());
    Faults.heal(gpu.handle);
    await(done);
    assertEquals(0, Faults.calls(gpu.handle, "synchronize_stream"));
    assertEquals(0, Faults.calls(gpu.handle, "synchronize_event"));
  }

  @Test
  void aStageThatBlocksHoldsUpNoOtherFuture() throws Exception {
    ContextPool pool = gpu.limitedPool(1, 1);
    CountDownLatch entered = new CountDownLatch(1);
    CompletableFuture<Void> carryOn = new CompletableFuture<>();
    CompletableFuture<Void> blocked;
    try (Lease held = pool.acquire()) {
      blocked =
          pool.acquireAsync()
              .thenAccept(
                  lease -> {
                    lease.close();
                    entered.countDown();
                    carryOn.join();
                  });
    }
    entered.await();
    assertWorks(pool.current());
    await(pool.current().synchronizeAsync());
    carryOn.complete(null);
    await(blocked);
  }
}
