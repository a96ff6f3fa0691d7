package io.ctxpool.djl;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.nn.core.Linear;
import ai.djl.training.EasyTrain;
import ai.djl.training.TrainingConfig;
import ai.djl.training.dataset.Dataset;
import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.DType;
import io.ctxpool.GpuRuntime;
import io.ctxpool.HeldCopies;
import io.ctxpool.Scope;
import io.ctxpool.djl.TrainingRun.Method;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Steps that start while a checkpoint is still copying what they will write. */
class OverlapTest extends DjlFixture {
  @TempDir Path dir;

  @Test
  void theOptimizerAndABatchNormWaitForTheCopy() throws Exception {
    race(run -> run.trainTo(run.trainer.batches() + 1));
  }

  @Test
  void soDoesAChangeThatAStepMakesInsideRun() throws Exception {
    race(
        run -> {
          NDArray weight = run.model.getBlock().getParameters().valueAt(0).getArray();
          run.trainer.nextBatch(
              run.data,
              batch -> {
                run.trainer.run(() -> weight.stopGradient().muli(0.5f));
                EasyTrain.trainBatch(run.trainer, batch);
                run.trainer.step();
              });
        });
  }

  @Test
  void theForwardAndBackwardPassesDoNotWaitForIt() throws Exception {
    try (GpuRuntime faulty = HeldCopies.open(GpuRuntime.builder().devices(0));
        Model model = Model.newInstance("model", device)) {
      model.setBlock(Linear.builder().setUnits(4).build());
      Scope scope = faulty.scope("run");
      TrainingConfig config = TrainingRun.config(device, Method.ADAM.optimizer(0));
      try (ScopedTrainer trainer =
          ScopedTrainer.open(scope, faulty.limitedPool(1, 1), model, config)) {
        trainer.initialize(TrainingRun.INPUT);
        Dataset data = TrainingRun.data(model.getNDManager(), /* random= */ false);
        trainer.fit(1, data, null);
        scope.checkpoint(dir);
        trainer.fit(2, data, null);
        scope.allocate("too large to copy under the cut", 0, DType.U8, 8 << 20);
        try (HeldCopies held = new HeldCopies(faulty)) {
          CompletableFuture<CheckpointResult> saved = scope.checkpointAsync(dir);
          trainer.nextBatch(
              data,
              batch -> {
                EasyTrain.trainBatch(trainer, batch);
                assertFalse(saved.isDone());
                held.close();
                trainer.step();
              });
          saved.join();
        }
      }
    }
  }

  private interface Step {
    void take(TrainingRun run) throws Exception;
  }

  private void race(Step step) throws Exception {
    try (TrainingRun run = new TrainingRun(gpu.scope("run"), pool, device, Method.ADAM, 1)) {
      // It is copied along with the rest, so that the copy outlasts a step.
      run.scope.allocate("ballast", 0, DType.U8, 128 << 20);
      run.trainTo(1);
      for (int round = 0; round < 2; round++) {
        Map<String, String> before = run.contents();
        CompletableFuture<CheckpointResult> saved =
            run.scope.checkpointAsync(dir, CheckpointOptions.builder().incremental(false).build());
        step.take(run);
        saved.join();
        assertNotEquals(before, run.contents());
        run.scope.restore(dir);
        assertEquals(before, run.contents());
        run.trainTo(run.trainer.batches() + 1);
      }
    }
  }
}
