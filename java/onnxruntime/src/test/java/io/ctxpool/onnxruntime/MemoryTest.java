package io.ctxpool.onnxruntime;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.onnxruntime.Models.DENSE_BYTES;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtSession;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.NeedsGpu;
import io.ctxpool.OutOfDeviceMemoryException;
import io.ctxpool.Refusals;
import io.ctxpool.Residency;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.Callable;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class MemoryTest extends OnnxFixture {
  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void theWeightsAreTheScopesAndAnIdleModelHasNothingElse(boolean evictable) throws Exception {
    Scope scope = evictable ? evictable("model") : gpu.scope("model");
    try (OnnxModel model = open(scope, Models.dense(1))) {
      long weights = scope.sizeBytes();
      assertTrue(weights >= DENSE_BYTES && weights < DENSE_BYTES + MIB, () -> weights + " bytes");
      try (OrtSession.Result kept = model.run(rows(1024))) {
        assertEquals(
            List.of(weights, weights, weights),
            List.of(scope.sizeBytes(), gpu.sizeBytes(), used()));
      }
    }
    assertEquals(List.of(0L, 0L), List.of(scope.sizeBytes(), used()));
  }

  @Test
  void anEvictedModelWakesWithItsWeightsAndLeavesAgainWithNoCopy(@TempDir Path folder)
      throws Exception {
    Scope scope = evictable("model");
    try (OnnxModel model = open(scope, Models.dense(1))) {
      float[] before = run(model, rows(8));
      for (int round = 0; round < 3; round++) {
        scope.evict();
        assertEquals(List.of(Residency.HOST, 0L), List.of(scope.residency(), used()));
        assertArrayEquals(before, run(model, rows(8)));
      }
      assertTrue(scope.residencyStats().copiedBytes() < 2 * DENSE_BYTES);
      assertEquals(0, scope.checkpoint(folder).buffers());
    }
  }

  @Test
  void moreModelsThanFitAreServedToManyThreads() throws Exception {
    limitTo(3 * DENSE_BYTES + 3 * MIB);
    Map<String, OnnxTensor> x = rows(128);
    List<OnnxModel> models = new ArrayList<>();
    List<float[]> expected = new ArrayList<>();
    for (int seed = 0; seed < 8; seed++) {
      models.add(open(evictable("model" + seed), Models.dense(seed)));
      expected.add(plain(Models.dense(seed), x));
    }
    onThreads(
        16,
        thread -> {
          for (int which : new SplittableRandom(thread).ints(12, 0, 8).toArray()) {
            assertClose(expected.get(which), run(models.get(which), x));
          }
        });
    assertTrue(gpu.residencyStats().wakes() >= 5);
  }

  @Test
  void runsThatDoNotFitTogetherTakeTurns() throws Exception {
    // A run has at least two activations of 2 MiB.
    limitTo(DENSE_BYTES + 9 * MIB);
    Map<String, OnnxTensor> x = rows(1024);
    float[] expected = plain(Models.dense(1), x);
    try (OnnxModel model = open(gpu.scope("model"), Models.dense(1))) {
      onThreads(12, thread -> assertClose(expected, run(model, x)));
    }
  }

  @Test
  @NeedsGpu
  void whatASessionKeepsOutsideTheLimitFollowsThePoolAndNotTheCallers() throws Exception {
    Map<String, OnnxTensor> x = rows(4);
    try (OnnxModel model = open(gpu, Models.dense(1))) {
      long free = gpu.device(0).freeBytes();
      for (int caller = 0; caller < 128; caller++) {
        onThreads(1, thread -> run(model, x));
      }
      // A set of handles for each caller would be 9 GiB on Hopper.
      assertTrue(free - gpu.device(0).freeBytes() < 1024L * MIB);
    }
  }

  @Test
  void aRunThatCannotFitIsRefusedWithTheNumbers() throws Exception {
    limitTo(12 * MIB);
    try (OnnxModel model = open(evictable("model"), Models.dense(1))) {
      assertFails(
          OutOfDeviceMemoryException.class,
          () -> model.run(rows(3072)),
          "no room for 6 MiB",
          "the limit is 12 MiB");
      assertFails(
          OutOfDeviceMemoryException.class, () -> model.run(rows(8192)), "no room for 16 MiB");
      assertClose(plain(Models.dense(1), rows(2)), run(model, rows(2)));
    }
    assertEquals(0, pool.stats().timeouts());
  }

  @Test
  void aModelThatCannotFitIsRefusedAndLeavesNothing() {
    limitTo(DENSE_BYTES / 2);
    assertFails(
        OutOfDeviceMemoryException.class,
        () -> open(evictable("model"), Models.dense(1)),
        "can take 2 MiB at most");
    assertEquals(List.of(0L, 0L), List.of(used(), pool.stats().timeouts()));
  }

  @Test
  void aShortageAsksTheListenerBeforeItFails() throws Exception {
    reopen(
        GpuRuntime.builder()
            .memoryLimit(16 * MIB)
            .onMemoryPressure((device, bytes) -> gpu.scope("cache").close()));
    try (OnnxModel model = open(gpu.scope("model"), Models.dense(1))) {
      DeviceBuffer cache = gpu.scope("cache").allocate("rows", 0, DType.U8, 11 * MIB);
      assertClose(plain(Models.dense(1), rows(1024)), run(model, rows(1024)));
      assertTrue(cache.isClosed());
    }
  }

  @Test
  void aRefusalAtAnyAllocationOfARunLeavesTheModelWorking() throws Exception {
    byte[] bytes = Models.encoder(100, 64, 2);
    Map<String, OnnxTensor> x = input(OnnxTensor.createTensor(ORT, new long[][] {{4, 5, 6}}));
    float[] expected = plain(bytes, x);
    Scope scope = evictable("model");
    int nth = 1;
    try (OnnxModel model = open(scope, bytes)) {
      long weights = scope.sizeBytes();
      for (; isRefused(nth, () -> run(model, x)); nth++) {
        assertEquals(weights, scope.sizeBytes());
        assertClose(expected, run(model, x));
      }
    }
    assertTrue(nth > 5, "only " + nth + " allocations");
  }

  @Test
  void aRefusalAtAnyAllocationOfAnOpenLeavesNothing() throws Exception {
    byte[] bytes = Models.dense(1);
    int nth = 1;
    for (; isRefused(nth, () -> open(evictable("model"), bytes)); nth++) {
      assertEquals(0, used());
    }
    assertTrue(nth > Models.LAYERS, "only " + nth + " allocations");
  }

  private static boolean isRefused(int nth, Callable<?> call) throws Exception {
    try (Refusals refusals = new Refusals(nth)) {
      var unused = call.call();
      return false;
    } catch (OutOfDeviceMemoryException refused) {
      assertTrue(refused.getMessage().contains("has no room for"), refused.getMessage());
      return true;
    }
  }
}
