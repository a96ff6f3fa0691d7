package io.ctxpool.djl;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import ai.djl.Model;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.Scope;
import io.ctxpool.djl.TrainingRun.Method;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.io.TempDir;

/** Makes models and scoped trainers, and closes them after each test. */
abstract class TrainerFixture extends DjlFixture {
  static final Class<IllegalArgumentException> REFUSED = IllegalArgumentException.class;
  static final Class<IllegalStateException> MISUSED = IllegalStateException.class;
  static final String WEIGHT = "parameters/01Linear_weight";

  private final List<AutoCloseable> opened = new ArrayList<>();

  @TempDir Path dir;

  @AfterEach
  void closeInReverse() throws Exception {
    while (!opened.isEmpty()) {
      opened.remove(opened.size() - 1).close();
    }
  }

  /** To a rounding error, since kernels may differ with the alignment of their memory. */
  void assertSameParameters(Model expected, Scope scope) {
    for (var named : expected.getBlock().getParameters()) {
      assertArrayEquals(
          named.getValue().getArray().toFloatArray(),
          download(scope.buffer("parameters/" + named.getKey())),
          1e-5f,
          named.getKey());
    }
  }

  float[] download(DeviceBuffer buffer) {
    float[] values = new float[(int) buffer.elements()];
    try (Lease ctx = pool.acquire(0)) {
      ctx.download(buffer, values);
    }
    return values;
  }

  TrainingRun run(String scope, Method method, int seed) {
    return keep(new TrainingRun(gpu.scope(scope), pool, device, method, seed));
  }

  ScopedTrainer open(Scope scope, Model model, DefaultTrainingConfig config) {
    return keep(ScopedTrainer.open(scope, pool, model, config));
  }

  DefaultTrainingConfig config(Method method) {
    return TrainingRun.config(device, method.optimizer(0));
  }

  /** With no dropout. */
  Model steadyModel() {
    return keep(TrainingRun.model(device, false));
  }

  Model smallModel() {
    Model model = keep(Model.newInstance("small", device));
    model.setBlock(Linear.builder().setUnits(4).build());
    return model;
  }

  <T extends AutoCloseable> T keep(T resource) {
    opened.add(resource);
    return resource;
  }
}
