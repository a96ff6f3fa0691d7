package io.ctxpool.onnxruntime;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;

/** Gives each test a runtime and a pool of four, on the back end that was asked for. */
abstract class OnnxFixture {
  static final int MIB = 1 << 20;
  static final OrtEnvironment ORT = OrtEnvironment.getEnvironment();

  /** Full precision, so that a GPU agrees with the CPU. */
  static final OnnxOptions EXACT = exact().build();

  GpuRuntime gpu;
  ContextPool pool;
  private final List<OnnxTensor> tensors = new ArrayList<>();

  @BeforeEach
  void openTheRuntime() {
    reopen(GpuRuntime.builder());
  }

  @AfterEach
  void closeTheRuntime() {
    gpu.close();
    tensors.stream().filter(tensor -> !tensor.isClosed()).forEach(OnnxTensor::close);
  }

  void reopen(GpuRuntime.Builder builder) {
    if (gpu != null) {
      gpu.close();
    }
    gpu = builder.devices(0).open();
    pool = gpu.limitedPool(4, 4);
  }

  void limitTo(long bytes) {
    reopen(GpuRuntime.builder().memoryLimit(bytes));
  }

  static OnnxOptions.Builder exact() {
    return OnnxOptions.builder().cudaOption("use_tf32", "0");
  }

  Scope evictable(String name) {
    return gpu.scope(name, ScopeOptions.builder().evictable(true).build());
  }

  OnnxModel open(Scope scope, byte[] model) throws OrtException {
    return OnnxModel.open(scope, pool, model, EXACT);
  }

  long used() {
    return gpu.device(0).usedBytes();
  }

  static float[] noise(long count) {
    SplittableRandom random = new SplittableRandom(count);
    float[] values = new float[(int) count];
    for (int i = 0; i < values.length; i++) {
      values[i] = (float) random.nextDouble(-1, 1);
    }
    return values;
  }

  /** Noise, as the input x. It is closed after the test. */
  Map<String, OnnxTensor> input(long... shape) throws OrtException {
    float[] values = noise(Arrays.stream(shape).reduce(1, Math::multiplyExact));
    return input(OnnxTensor.createTensor(ORT, FloatBuffer.wrap(values), shape));
  }

  Map<String, OnnxTensor> input(OnnxTensor x) {
    tensors.add(x);
    return Map.of("x", x);
  }

  Map<String, OnnxTensor> rows(int count) throws OrtException {
    return input(count, Models.WIDTH);
  }

  static float[] floats(OrtSession.Result result) {
    return ((OnnxTensor) result.get(0)).getFloatBuffer().array();
  }

  static float[] run(OnnxModel model, Map<String, ?> inputs) throws OrtException {
    try (OrtSession.Result result = model.run(inputs)) {
      return floats(result);
    }
  }

  /** What ONNX Runtime gives alone, on the CPU. */
  static float[] plain(byte[] model, Map<String, OnnxTensor> inputs) throws OrtException {
    try (OrtSession.SessionOptions options = new OrtSession.SessionOptions();
        OrtSession session = ORT.createSession(model, options);
        OrtSession.Result result = session.run(inputs)) {
      return floats(result);
    }
  }

  static void assertClose(float[] expected, float[] actual) {
    assertArrayEquals(expected, actual, 1e-3f);
  }

  interface Work {
    void run(int thread) throws Exception;
  }

  static void onThreads(int count, Work work) throws Exception {
    on(Executors.newCachedThreadPool(), count, work);
  }

  static void on(ExecutorService threads, int count, Work work) throws Exception {
    List<Callable<Object>> tasks = new ArrayList<>();
    for (int i = 0; i < count; i++) {
      int thread = i;
      tasks.add(
          () -> {
            work.run(thread);
            return null;
          });
    }
    try {
      for (Future<Object> task : threads.invokeAll(tasks)) {
        task.get();
      }
    } finally {
      threads.shutdown();
    }
  }
}
