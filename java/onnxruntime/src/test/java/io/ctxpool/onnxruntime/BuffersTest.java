package io.ctxpool.onnxruntime;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.onnxruntime.Graph.ANY;
import static io.ctxpool.onnxruntime.Graph.FLOAT;
import static io.ctxpool.onnxruntime.Models.WIDTH;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtException;
import io.ctxpool.AcquireOptions;
import io.ctxpool.Backend;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Collections;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.atomic.AtomicBoolean;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class BuffersTest extends OnnxFixture {
  @TempDir Path folder;

  @Test
  void aRunComesAfterTheWorkOnItsInputAndItsOutputFeedsAProduct() throws Exception {
    int rows = 2048;
    float[] identity = new float[WIDTH * WIDTH];
    for (int i = 0; i < WIDTH; i++) {
      identity[i * WIDTH + i] = 1;
    }
    float[] expected = plain(Models.dense(1), rows(rows));
    DeviceBuffer same = gpu.allocate("identity", 0, DType.F32, WIDTH, WIDTH);
    DeviceBuffer source = gpu.device(0).allocate(DType.F32, rows, WIDTH);
    DeviceBuffer x = evictable("inputs").allocate("x", 0, DType.F32, rows, WIDTH);
    DeviceBuffer y = gpu.scope("outputs").allocate("y", 0, DType.F32, rows, WIDTH);
    float[] actual = new float[rows * WIDTH];
    try (OnnxModel model = open(evictable("model"), Models.dense(1));
        Lease ctx = pool.acquire()) {
      ctx.upload(same, identity);
      ctx.upload(source, noise(actual.length));
      try (Lease other = pool.acquire(AcquireOptions.builder().freshOwner().build())) {
        other.blas().gemm(source, same, x);
      }
      model.run(Map.of("x", x), Map.of("y", y));
      ctx.blas().gemm(y, same, source);
      ctx.download(source, actual);
      assertClose(expected, actual);

      gpu.scope("inputs").evict();
      assertClose(
          Arrays.copyOfRange(expected, WIDTH, 3 * WIDTH), run(model, Map.of("x", x.slice(1, 2))));
    }
  }

  @Test
  void badValuesAreRefusedAndTheModelGoesOn() throws Exception {
    DeviceBuffer x = gpu.device(0).allocate(DType.F32, 2, WIDTH);
    DeviceBuffer odd =
        gpu.device(0).allocate(DType.F32, 1 + WIDTH).slice(1, WIDTH).reshape(1, WIDTH);
    DeviceBuffer small = gpu.device(0).allocate(DType.F32, 1, WIDTH);
    DeviceBuffer closed = gpu.device(0).allocate(DType.F32, 2, WIDTH);
    closed.close();
    Map<String, OnnxTensor> closedTensor = rows(1);
    closedTensor.get("x").close();
    try (OnnxModel model = open(gpu, Models.dense(1));
        GpuRuntime other = GpuRuntime.builder().backend(Backend.HOST).open()) {
      Map<String, ?> foreign = Map.of("x", other.device(0).allocate(DType.F32, 2, WIDTH));
      assertFails(OrtException.class, () -> model.run(Map.of("z", x)), "inputs are [x], not [z]");
      assertThrows(OrtException.class, () -> model.run(Map.of()));
      assertFails(
          OrtException.class,
          () -> model.run(Map.of("x", x), Set.of("z")),
          "Unknown output name z");
      assertFails(OrtException.class, () -> model.run(Map.of("x", x.reshape(2 * WIDTH))), "rank");
      assertThrows(OrtException.class, () -> model.run(Map.of("x", x), Map.of("y", small)));
      assertFails(
          OrtException.class,
          () -> model.run(Map.of("x", gpu.allocate("i", 0, DType.I32, 1, WIDTH))),
          "int32");
      assertFails(
          IllegalArgumentException.class,
          () -> model.run(Map.of("x", gpu.allocate("c", 0, DType.C64, 1))),
          "C64");
      assertFails(
          IllegalArgumentException.class,
          () -> model.run(Map.of("x", new float[2][WIDTH])),
          "not float[][]");
      assertFails(
          IllegalArgumentException.class,
          () -> model.run(Collections.singletonMap("x", null)),
          "not null");
      assertFails(
          IllegalArgumentException.class, () -> model.run(Map.of("x", odd)), "multiple of 16");
      assertFails(
          IllegalArgumentException.class,
          () -> model.run(Map.of("x", x), Map.of("y", x)),
          "shares memory");
      assertFails(IllegalArgumentException.class, () -> model.run(foreign), "of its runtime");
      assertFails(IllegalStateException.class, () -> model.run(Map.of("x", closed)), "closed");
      assertFails(IllegalStateException.class, () -> model.run(closedTensor), "closed");
      assertArrayEquals(new float[2 * WIDTH], run(model, Map.of("x", x)));
      assertArrayEquals(new float[0], run(model, Map.of("x", x.slice(0, 0))));
    }
  }

  /** y = x a' + b, in a form that ONNX Runtime would fold and repack if a were a constant. */
  private static byte[] affine() {
    Graph graph = new Graph(1);
    String a =
        graph.op("Transpose", graph.op("Abs", graph.floats("a", new float[64 * 64], 64, 64)));
    String product = graph.op("MatMul", graph.input("x", FLOAT, ANY, 64), a);
    return graph
        .output("y", FLOAT, graph.op("Add", product, graph.floats("b", new float[64], 64)))
        .toModel();
  }

  private void fill(Scope scope, float value) {
    try (Lease ctx = pool.acquire(scope)) {
      for (DeviceBuffer buffer : scope.buffers().values()) {
        float[] values = new float[(int) buffer.elements()];
        Arrays.fill(values, value);
        ctx.upload(buffer, values);
      }
    }
  }

  @Test
  void eachRunSeesOneVersionOfWeightsThatAreBeingReplaced() throws Exception {
    Scope scope = evictable("model");
    scope.allocate("a", 0, DType.F32, 64, 64);
    scope.allocate("b", 0, DType.F32, 64);
    fill(scope, 1);
    scope.export(folder.resolve("one.safetensors"));
    fill(scope, 2);
    scope.checkpoint(folder.resolve("two"));
    float[][] ones = new float[3][64];
    Arrays.stream(ones).forEach(row -> Arrays.fill(row, 1));
    Map<String, OnnxTensor> x = input(OnnxTensor.createTensor(ORT, ones));

    AtomicBoolean done = new AtomicBoolean();
    try (OnnxModel model =
        OnnxModel.open(scope, pool, affine(), exact().weights(scope.buffers()).build())) {
      assertEquals(Set.of("x"), model.inputs().keySet());
      onThreads(
          5,
          thread -> {
            while (thread > 0 && !done.get()) {
              float[] y = run(model, x);
              for (float value : y) {
                assertTrue(
                    value == y[0] && (value == 65 || value == 130), "a mixture gave " + value);
              }
            }
            try {
              for (int round = 0; thread == 0 && round < 15; round++) {
                scope.load(folder.resolve("one.safetensors"), 0);
                assertEquals(65, run(model, x)[0]);
                scope.evict();
                scope.restore(folder.resolve("two"));
                assertEquals(130, run(model, x)[0]);
              }
            } finally {
              done.set(true);
            }
          });
      scope.buffer("b").close();
      assertFails(IllegalStateException.class, () -> model.run(x), "closed");
    }
  }

  @Test
  void weightsThatAreNotTheModelsAreRefused() {
    Scope scope = gpu.scope("model");
    DeviceBuffer b = scope.allocate("b", 0, DType.F32, 64);
    assertRefused(scope, affine(), "bias", b, "no weight named \"bias\"", "[a, b]");
    assertRefused(scope, affine(), "a", b, "[64, 64]");
    assertRefused(
        scope, affine(), "b", scope.allocate("half", 0, DType.F16, 64), "element type [1], not 10");
    assertRefused(
        scope,
        affine(),
        "b",
        gpu.allocate("outside", 0, DType.F32, 64),
        "named buffer of scope \"model\"");
    assertRefused(scope, affine(), "b", gpu.device(0).allocate(DType.F32, 64), "named buffer");
    assertRefused(scope, Arrays.copyOf(affine(), 1000), "b", b, ".onnx format");
  }

  private void assertRefused(
      Scope scope, byte[] model, String name, DeviceBuffer weight, String... causes) {
    OnnxOptions options = exact().weights(Map.of(name, weight)).build();
    assertFails(
        IllegalArgumentException.class, () -> OnnxModel.open(scope, pool, model, options), causes);
  }
}
