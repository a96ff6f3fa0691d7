package io.ctxpool;

import static io.ctxpool.Concurrently.inParallel;
import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import org.junit.jupiter.api.Test;

class ScopeTest extends RuntimeFixture {
  @Test
  void aScopeIsANamePrefix() {
    Scope model = gpu.scope("model");
    DeviceBuffer weights = model.scope("layer").allocate("w", 0, DType.F32, 2, 3);
    model.allocate("bias", 0, DType.F32, 3);
    gpu.scope("model2").allocate("w", 0, DType.F32, 1);
    try (DeviceBuffer anonymous = gpu.device(0).allocate(DType.F32, 1)) {
      assertEquals("model/layer/w", weights.name());
      assertEquals(weights, gpu.buffer("model/layer/w"));
      assertEquals(weights, model.buffers().get("layer/w"));
      assertEquals(List.of("bias", "layer/w"), List.copyOf(model.buffers().keySet()));
      assertEquals(Set.of("model/bias", "model/layer/w", "model2/w"), gpu.buffers().keySet());
    }
  }

  @Test
  void namesCanHoldAnyUnicode() {
    String name = "poids \u00e9\u4e2d\ud83d\ude00\0.weight";
    Scope scope = gpu.scope(name);
    assertEquals(name + "/" + name, scope.allocate(name, 0, DType.U8, 1).name());
    assertEquals(Set.of(name), scope.buffers().keySet());
  }

  @Test
  void closingAScopeClosesWhatIsInsideItAndNothingElse() {
    Scope outer = gpu.scope("a");
    Scope inner = outer.scope("b");
    DeviceBuffer inside = inner.allocate("w", 0, DType.U8, 100);
    DeviceBuffer beside = gpu.scope("ab").allocate("w", 0, DType.U8, 7);
    outer.close();
    assertTrue(inside.isClosed());
    assertFalse(beside.isClosed());
    assertEquals(7, gpu.device(0).usedBytes());
    assertFails(IllegalStateException.class, inner::buffers, "\"a/b\" is closed");

    DeviceBuffer successor = gpu.scope("a").scope("b").allocate("w", 0, DType.U8, 1);
    outer.close();
    inside.close();
    assertFalse(successor.isClosed(), "the old scope and buffer have no hold on the name");
    assertNotEquals(inside, successor);
  }

  @Test
  void closingAnyLookUpOfANamedBufferClosesThemAllAndFreesTheName() {
    DeviceBuffer first = gpu.allocate("w", 0, DType.U8, 1);
    gpu.buffer("w").close();
    assertTrue(first.isClosed());
    assertEquals(DType.F64, gpu.allocate("w", 0, DType.F64, 2).dtype());
  }

  @Test
  void getOrAllocateKeepsTheContentAndRefusesAnotherShape() {
    Context ctx = gpu.basicPool(1).current();
    ctx.upload(gpu.getOrAllocate("w", 0, DType.I32, 2), new int[] {1, 2});
    assertArrayEquals(new int[] {1, 2}, ints(ctx, gpu.getOrAllocate("w", 0, DType.I32, 2)));
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.getOrAllocate("w", 0, DType.I32, 3),
        "I32[2]",
        "I32[3]");
  }

  @Test
  void racingCallersOfGetOrAllocateGetOneBuffer() throws Exception {
    Set<Long> addresses = ConcurrentHashMap.newKeySet();
    inParallel(
        8,
        index -> {
          for (int round = 0; round < 200; round++) {
            addresses.add(gpu.getOrAllocate("w" + round, 0, DType.U8, 1000).address());
          }
        });
    assertEquals(200, addresses.size());
    assertEquals(200 * 1000, gpu.device(0).usedBytes());
  }

  @Test
  void aLeaseThatNamesAScopeReadsAnythingButWritesOnlyThere() {
    DeviceBuffer own = gpu.scope("a").allocate("w", 0, DType.I32, 1);
    DeviceBuffer foreign = gpu.scope("b").allocate("w", 0, DType.I32, 1);
    AcquireOptions options = AcquireOptions.builder().scope(gpu.scope("a")).build();
    try (Lease ctx = gpu.limitedPool(1, 1).acquire(options)) {
      ctx.copy(foreign, own);
      assertWorks(ctx);
      assertFails(IllegalArgumentException.class, () -> ctx.copy(own, foreign), "\"b/w\"");
    }
  }
}
