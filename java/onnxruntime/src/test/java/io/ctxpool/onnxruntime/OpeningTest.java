package io.ctxpool.onnxruntime;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.onnxruntime.Graph.FLOAT;
import static io.ctxpool.onnxruntime.Models.DENSE_BYTES;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assumptions.assumeFalse;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtProvider;
import ai.onnxruntime.OrtSession;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.NeedsGpu;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.Set;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class OpeningTest extends OnnxFixture {
  @TempDir Path folder;

  @Test
  void aFileAndItsBytesGiveWhatPlainOnnxRuntimeGives() throws Exception {
    byte[] bytes = Models.convolutional();
    Path file = Files.write(folder.resolve("a modèle.onnx"), bytes);
    Map<String, OnnxTensor> images = input(5, 3, 32, 32);
    try (OnnxModel fromFile = OnnxModel.open(gpu.scope("file"), pool, file, EXACT);
        OnnxModel fromBytes = open(gpu, bytes)) {
      assertEquals(
          List.of(Set.of("x"), Set.of("y")),
          List.of(fromFile.inputs().keySet(), fromFile.outputs().keySet()));
      assertClose(plain(bytes, images), run(fromFile, images));
      assertClose(plain(bytes, images), run(fromBytes, images));
    }
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void externalDataIsReadFromBesideTheFile(boolean withWeights) throws Exception {
    Graph graph = new Graph(1);
    String product =
        graph.op("MatMul", graph.input("x", FLOAT, 1, 2), graph.external("w", "w.bin", 2, 2));
    graph.output("y", FLOAT, graph.op("Add", product, graph.floats("b", new float[2], 2)));
    Path file = Files.write(folder.resolve("model.onnx"), graph.toModel());
    Files.write(folder.resolve("w.bin"), Graph.bytes(new float[] {1, 2, 3, 4}));
    Map<String, DeviceBuffer> weights =
        withWeights ? Map.of("b", gpu.allocate("b", 0, DType.F32, 2)) : Map.of();
    try (OnnxModel model = OnnxModel.open(gpu, pool, file, exact().weights(weights).build())) {
      assertClose(
          new float[] {31, 42},
          run(model, input(OnnxTensor.createTensor(ORT, new float[][] {{1, 10}}))));
    }
  }

  @Test
  void theUsersOptionsTakeEffectAndStayAsTheyWere() throws Exception {
    byte[] bytes = Models.dense(1);
    OrtSession.SessionOptions own = new OrtSession.SessionOptions();
    own.setSymbolicDimensionValue("x0", 3);
    OnnxOptions options = exact().sessionOptions(own).build();
    for (String name : List.of("first", "second")) {
      try (OnnxModel model = OnnxModel.open(gpu.scope(name), pool, bytes, options)) {
        assertClose(plain(bytes, rows(3)), run(model, rows(3)));
        assertFails(OrtException.class, () -> model.run(rows(2)), "Expected: 3");
      }
    }
    assertEquals(Map.of(), own.getConfigEntries());
    own.close();
    assertFails(
        IllegalStateException.class,
        () -> OnnxModel.open(gpu, pool, bytes, options),
        "closed SessionOptions");
  }

  @Test
  void operatorsRunInParallelIfTheUserAsks() throws Exception {
    byte[] bytes = Models.encoder(100, 64, 2);
    Map<String, OnnxTensor> ids =
        input(OnnxTensor.createTensor(ORT, new long[][] {{1, 2, 3}, {7, 8, 9}}));
    float[] expected = plain(bytes, ids);
    try (OrtSession.SessionOptions own = new OrtSession.SessionOptions()) {
      own.setExecutionMode(OrtSession.SessionOptions.ExecutionMode.PARALLEL);
      own.setInterOpNumThreads(3);
      try (OnnxModel model =
          OnnxModel.open(gpu, pool, bytes, exact().sessionOptions(own).build())) {
        onThreads(40, thread -> assertClose(expected, run(model, ids)));
      }
    }
    assertEquals(0, used());
  }

  @Test
  void whatIsNoModelIsRefusedAndLeavesNothing() throws Exception {
    Path text = Files.writeString(folder.resolve("model.onnx"), "version https://git-lfs");
    byte[] cutShort = Arrays.copyOf(Models.dense(1), 2 * MIB);
    assertFails(
        IllegalArgumentException.class, () -> OnnxModel.open(gpu, pool, folder), "is a folder");
    assertFails(
        IllegalArgumentException.class,
        () -> OnnxModel.open(gpu, pool, folder.resolve("none")),
        "does not exist");
    assertFails(OrtException.class, () -> OnnxModel.open(gpu, pool, text), "model.onnx");
    assertFails(OrtException.class, () -> open(gpu, cutShort), "protobuf");
    assertThrows(OrtException.class, () -> open(gpu, new byte[0]));
    assertFails(
        IllegalArgumentException.class,
        () -> OnnxModel.open(gpu, pool, cutShort, exact().device(7).build()),
        "7");
    assertFails(
        IllegalArgumentException.class,
        () -> exact().cudaOption("enable_cuda_graph", "1"),
        "enable_cuda_graph");
    assertEquals(0, used());
  }

  @Test
  void theCpuJarIsNeverUsedForCuda() {
    assumeFalse(
        OrtEnvironment.getAvailableProviders().contains(OrtProvider.CUDA), "needs the CPU jar");
    try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
      assertFails(
          IllegalStateException.class,
          () -> CudaProvider.add(options, 0, OptionalLong.empty(), Map.of()),
          "com.microsoft.onnxruntime:onnxruntime_gpu");
    }
  }

  @Test
  void aLibraryThatTheProviderLacksIsNamed() {
    OrtException failure =
        new OrtException(
            "Failed to load library libonnxruntime_providers_cuda.so with error: libcublasLt.so.12:"
                + " cannot open shared object file: No such file or directory");
    assertFails(
        IllegalStateException.class,
        () -> CudaProvider.explained(failure),
        "needs libcublasLt.so.12,");
    OrtException later =
        new OrtException("cuDNN is unavailable: libcudnn.so: cannot open shared object file");
    assertFails(
        IllegalStateException.class, () -> CudaProvider.explained(later), "needs libcudnn.so.9,");
    OrtException other = new OrtException("something else");
    assertSame(other, CudaProvider.explained(other));
  }

  @Test
  @NeedsGpu
  void aSecondCudaProviderIsRefused() throws Exception {
    try (OrtSession.SessionOptions own = new OrtSession.SessionOptions()) {
      own.addCUDA(0);
      OnnxOptions options = exact().sessionOptions(own).build();
      assertFails(
          IllegalArgumentException.class,
          () -> OnnxModel.open(gpu, pool, Models.dense(1), options),
          "cudaOption");
    }
  }

  @Test
  void aModelRunsOnAPartition() throws Exception {
    reopen(GpuRuntime.builder().partitions(16, 16));
    byte[] bytes = Models.dense(1);
    Map<String, OnnxTensor> x = rows(64);
    float[] expected = plain(bytes, x);
    try (OnnxModel model = OnnxModel.open(gpu, pool, bytes, exact().device(1).build())) {
      onThreads(16, thread -> assertClose(expected, run(model, x)));
      assertEquals(0, used());
      assertTrue(gpu.device(1).usedBytes() >= DENSE_BYTES);
    }
  }

  @Test
  void aVersionThatDiffersIsNamed() {
    assertFails(
        IllegalStateException.class,
        () -> new OrtInternals(ORT, "1.17.3", "nativeHandle"),
        "1.17.3: it is too old",
        "1.21.0");
    assertFails(
        IllegalStateException.class,
        () -> new OrtInternals(ORT, "2.0.0-dev", "renamed"),
        "2.0.0-dev",
        "renamed");
  }
}
