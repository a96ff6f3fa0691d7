package io.ctxpool.onnxruntime;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.onnxruntime.Graph.ANY;
import static io.ctxpool.onnxruntime.Graph.INT64;
import static io.ctxpool.onnxruntime.Graph.STRING;
import static io.ctxpool.onnxruntime.Models.DENSE_BYTES;
import static io.ctxpool.onnxruntime.Models.WIDTH;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtSession;
import io.ctxpool.Scope;
import io.ctxpool.SuspendLevel;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicBoolean;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;

class LifetimeTest extends OnnxFixture {
  @ParameterizedTest
  @EnumSource(SuspendLevel.class)
  void suspensionWorksUnderLoad(SuspendLevel level) throws Exception {
    Map<String, OnnxTensor> x = rows(16);
    List<OnnxModel> models =
        List.of(
            open(gpu.scope("plain"), Models.dense(1)),
            open(evictable("evictable"), Models.dense(1)));
    float[] expected = plain(Models.dense(1), x);
    AtomicBoolean done = new AtomicBoolean();
    onThreads(
        9,
        thread -> {
          while (thread > 0 && !done.get()) {
            assertClose(expected, run(models.get(thread % 2), x));
          }
          try {
            for (int round = 0; thread == 0 && round < 2; round++) {
              assertClose(expected, run(models.get(round), x));
              gpu.suspend(level);
              assertEquals(0, gpu.device(0).memoryStats().mappedBytes());
              gpu.resume();
            }
          } finally {
            done.set(true);
          }
        });
    assertClose(expected, run(models.get(0), x));
  }

  @Test
  void aResultOutlastsASuspensionItsModelAndTheRuntime() throws Exception {
    OnnxModel model = open(evictable("model"), Models.dense(1));
    try (OrtSession.Result result = model.run(rows(4))) {
      float[] first = floats(result);
      gpu.suspend(SuspendLevel.MEMORY);
      assertArrayEquals(first, floats(result));
      gpu.resume();
      model.close();
      assertEquals(4 * WIDTH, run(open(gpu, Models.dense(2)), rows(4)).length);
      gpu.close();
      assertArrayEquals(first, floats(result));
    }
  }

  @Test
  void closingUnderLoadFailsNoRunThatHadBegun() throws Exception {
    Map<String, OnnxTensor> x = rows(64);
    float[] expected = plain(Models.dense(1), x);
    for (int round = 0; round < 6; round++) {
      Scope scope = evictable("model" + round);
      OnnxModel model = open(scope, Models.dense(1));
      AutoCloseable closed = round % 2 == 0 ? model : scope;
      CountDownLatch running = new CountDownLatch(20);
      onThreads(
          9,
          thread -> {
            if (thread == 0) {
              running.await();
              closed.close();
              return;
            }
            assertFails(
                IllegalStateException.class,
                () -> {
                  for (; ; running.countDown()) {
                    assertClose(expected, run(model, x));
                  }
                },
                "is closed");
          });
      assertEquals(0, used());
    }
  }

  /** On the CPU a session's strings are in its blocks, and it reads them as it closes. */
  @ParameterizedTest
  @ValueSource(strings = {"model", "scope", "runtime", "suspended runtime"})
  void anEvictedModelWithStringsClosesWith(String what) throws Exception {
    Graph graph = new Graph(1);
    String labels =
        graph.strings("a label that is too long to lie inside its std::string", "short");
    graph.output("y", STRING, graph.op("Gather", labels, graph.input("x", INT64, ANY)));
    Scope scope = evictable("model");
    OnnxModel model = open(scope, graph.toModel());
    Map<String, OnnxTensor> x = input(OnnxTensor.createTensor(ORT, new long[] {1}));
    try (OrtSession.Result result = model.run(x)) {
      scope.evict();
      if (what.startsWith("suspended")) {
        gpu.suspend(SuspendLevel.MEMORY);
      }
      Map.<String, AutoCloseable>of("model", model, "scope", scope).getOrDefault(what, gpu).close();
      assertArrayEquals(new String[] {"short"}, (String[]) result.get(0).getValue());
    }
    assertFails(IllegalStateException.class, () -> model.run(x), "is closed");
    model.close();
  }

  @Test
  void closingAnOldScopeAgainLeavesTheModelOfANewOne() throws Exception {
    Scope old = evictable("model");
    open(old, Models.dense(1));
    old.close();
    assertEquals(0, used());
    assertFails(IllegalStateException.class, () -> open(old, Models.dense(1)), "is closed");
    OnnxModel model = open(evictable("model"), Models.dense(2));
    old.close();
    assertClose(plain(Models.dense(2), rows(1)), run(model, rows(1)));
  }

  @Test
  void modelsOpenAtOnceIntoTheirOwnScopes() throws Exception {
    Map<String, OnnxTensor> x = rows(2);
    onThreads(
        8,
        thread -> {
          Scope scope = evictable("model" + thread);
          OnnxModel model = open(scope, Models.dense(thread));
          assertEquals(DENSE_BYTES / MIB, scope.sizeBytes() / MIB);
          assertClose(plain(Models.dense(thread), x), run(model, x));
        });
  }

  @Test
  @Tag("virtual-threads")
  void aThousandVirtualThreadsShareThePoolsContexts() throws Exception {
    limitTo(DENSE_BYTES + 3 * MIB);
    Map<String, OnnxTensor> x = rows(4);
    List<OnnxModel> models =
        List.of(open(evictable("a"), Models.dense(0)), open(evictable("b"), Models.dense(1)));
    List<float[]> expected = List.of(plain(Models.dense(0), x), plain(Models.dense(1), x));
    var threads =
        (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
    on(
        threads,
        1000,
        thread -> assertClose(expected.get(thread % 2), run(models.get(thread % 2), x)));
    assertEquals(4, pool.stats().total());
  }
}
