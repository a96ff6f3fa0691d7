package io.ctxpool.djl;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import io.ctxpool.CheckpointException;
import io.ctxpool.CheckpointOptions;
import io.ctxpool.Checkpoints;
import io.ctxpool.DType;
import io.ctxpool.ProgressListener;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class CheckpointListenerTest extends DjlFixture {
  private static final Shape INPUT = new Shape(4, 3);

  private final List<Model> models = new ArrayList<>();

  @TempDir Path dir;

  @AfterEach
  void closeTheModels() {
    models.forEach(Model::close);
  }

  @Test
  void aRunThatStoppedWithinAnEpochResumesAsIfUninterrupted() throws Exception {
    List<float[]> whole = trainWithSgd("whole", dir.resolve("whole"), 6);
    // The listener hears of the fourth batch before its step, and saves the first three.
    trainWithSgd("stopped", dir, 4);
    assertEquals(List.of(1L, 1L, 3L), progress(listener("reader").open()));
    assertArrayEquals(whole.toArray(), trainWithSgd("resumed", dir, 6).toArray());
  }

  private List<float[]> trainWithSgd(String scope, Path directory, int batches) throws Exception {
    CheckpointListener saver =
        CheckpointListener.builder(gpu.scope(scope), pool, directory).everyBatches(1).open();
    Optimizer sgd =
        Optimizer.sgd()
            .setLearningRateTracker(Tracker.factor().setBaseValue(0.1f).setFactor(0.9f).build())
            .optBeginNumUpdate((int) saver.batches())
            .build();
    DefaultTrainingConfig config =
        config(saver, device).optOptimizer(sgd).optInitializer(Initializer.ONES, "weight");
    try (Trainer trainer = model(linear(2)).newTrainer(config)) {
      saver.initialize(trainer, INPUT);
      while (true) {
        long skip = saver.batchesInEpoch();
        for (var batch : trainer.iterateDataset(dataset())) {
          if (skip-- <= 0) {
            EasyTrain.trainBatch(trainer, batch);
            trainer.step();
            if (saver.batches() == batches) {
              return values(trainer);
            }
          }
        }
        saver.onEpoch(trainer);
      }
    }
  }

  @Test
  void aFitResumesWithEveryParameterAndRunningMean() throws Exception {
    CheckpointListener first = listener("first").open();
    List<float[]> trained;
    try (Trainer trainer = trainer(first, normalised())) {
      assertFalse(first.initialize(trainer, INPUT));
      fit(trainer, 3);
      trained = values(trainer);
    }
    CheckpointListener second = listener("second").open();
    assertEquals(List.of(3L, 0L, 6L), progress(second));
    try (Trainer trainer = trainer(second, normalised())) {
      assertTrue(second.initialize(trainer, INPUT));
      assertEquals(6, trained.size());
      assertArrayEquals(trained.toArray(), values(trainer).toArray());
      fit(trainer, 1);
    }
    assertEquals(List.of(4L, 0L, 8L), progress(listener("third").open()));
  }

  @Test
  void trainingGoesOnWhileACheckpointIsWritten() throws Exception {
    CompletableFuture<Void> release = new CompletableFuture<>();
    CheckpointListener saver = listener("first").options(with(progress -> release.join())).open();
    List<float[]> atTheSave;
    try (Trainer trainer = trainer(saver, linear(2))) {
      saver.initialize(trainer, INPUT);
      try {
        fit(trainer, 1);
        atTheSave = values(trainer);
        for (var batch : trainer.iterateDataset(dataset())) {
          EasyTrain.trainBatch(trainer, batch);
          trainer.step();
        }
        assertEquals(List.of(1L, 2L, 4L), progress(saver));
        assertEquals(List.of(), Checkpoints.generations(dir));
      } finally {
        release.complete(null);
      }
    }
    CheckpointListener next = listener("second").open();
    try (Trainer trainer = trainer(next, linear(2))) {
      next.initialize(trainer, INPUT);
      assertEquals(List.of(1L, 0L, 2L), progress(next));
      assertArrayEquals(atTheSave.toArray(), values(trainer).toArray());
    }
  }

  @Test
  void aWriteThatFailsInTheBackgroundIsThrown() throws Exception {
    Path root = dir.resolve("moved-midway");
    CheckpointListener saver =
        CheckpointListener.builder(gpu.scope("first"), pool, root)
            .options(with(progress -> root.toFile().renameTo(dir.resolve("elsewhere").toFile())))
            .open();
    Trainer trainer = trainer(saver, linear(2));
    saver.initialize(trainer, INPUT);
    fit(trainer, 1);
    assertThrows(CheckpointException.class, trainer::close);
    trainer.close();
  }

  @Test
  void aCopyThatFailedHalfwayIsNeverSaved() throws Exception {
    Scope scope = gpu.scope("first");
    CheckpointListener saver = listener("first").open();
    try (Trainer trainer = trainer(saver, linear(2))) {
      saver.initialize(trainer, INPUT);
      scope.allocate("parameters/bias", 0, DType.U8, 1);
      assertFails(IllegalArgumentException.class, () -> fit(trainer, 1), "bias");
      assertFails(CheckpointException.class, () -> scope.checkpoint(dir), "only in part");
    }
  }

  @Test
  void aCheckpointOfAnotherModelChangesNothing() throws Exception {
    CheckpointListener first = listener("first").open();
    try (Trainer trainer = trainer(first, linear(2))) {
      first.initialize(trainer, INPUT);
      fit(trainer, 1);
    }
    CheckpointListener next = listener("second").open();
    try (Trainer deeper = trainer(next, normalised());
        Trainer wider = trainer(next, linear(2))) {
      assertFails(
          IllegalArgumentException.class, () -> next.initialize(deeper, INPUT), "another model");

      Shape other = new Shape(4, 5);
      wider.initialize(other);
      List<float[]> before = values(wider);
      assertFails(IllegalArgumentException.class, () -> next.initialize(wider, other), "weight");
      assertArrayEquals(before.toArray(), values(wider).toArray());
    }
  }

  @Test
  void misuseIsRefusedWithItsRemedy() {
    assertFails(IllegalArgumentException.class, () -> listener("a").everyBatches(0), "at least 1");
    CheckpointListener saver = listener("a").open();
    assertFails(IllegalArgumentException.class, () -> listener("a").open(), "djl-progress");

    try (Trainer plain = trainer(saver, linear(2));
        Trainer elsewhere = trainer(saver, linear(2), Device.gpu(7))) {
      plain.initialize(INPUT);
      assertFails(IllegalStateException.class, () -> fit(plain, 1), "in place of");
      assertFails(
          IllegalArgumentException.class, () -> saver.initialize(elsewhere, INPUT), "gpu(7)");
      saver.initialize(plain, INPUT);
      assertFails(IllegalStateException.class, () -> saver.initialize(plain, INPUT), "already");
    }
  }

  private CheckpointListener.Builder listener(String scope) {
    return CheckpointListener.builder(gpu.scope(scope), pool, dir);
  }

  private Trainer trainer(CheckpointListener listener, Block block) {
    return trainer(listener, block, device);
  }

  private Trainer trainer(CheckpointListener listener, Block block, Device trainOn) {
    return model(block).newTrainer(config(listener, trainOn));
  }

  private Model model(Block block) {
    Model model = Model.newInstance("model", device);
    models.add(model);
    model.setBlock(block);
    return model;
  }

  private static DefaultTrainingConfig config(CheckpointListener listener, Device trainOn) {
    return new DefaultTrainingConfig(Loss.l2Loss())
        .optDevices(new Device[] {trainOn})
        .addTrainingListeners(listener);
  }

  private void fit(Trainer trainer, int epochs) throws Exception {
    EasyTrain.fit(trainer, epochs, dataset(), null);
  }

  /** Two batches. */
  private ArrayDataset dataset() {
    return new ArrayDataset.Builder()
        .setData(manager.arange(24f).reshape(8, 3).sin())
        .optLabels(manager.arange(16f).reshape(8, 2))
        .setSampling(4, /* random= */ false)
        .build();
  }

  private static CheckpointOptions with(ProgressListener listener) {
    return CheckpointOptions.builder().progress(listener).build();
  }

  private static Block linear(int units) {
    return Linear.builder().setUnits(units).build();
  }

  private static Block normalised() {
    return new SequentialBlock().add(linear(2)).add(BatchNorm.builder().build());
  }

  private static List<Long> progress(CheckpointListener listener) {
    return List.of((long) listener.epochs(), listener.batchesInEpoch(), listener.batches());
  }

  private static List<float[]> values(Trainer trainer) {
    return trainer.getModel().getBlock().getParameters().values().stream()
        .map(parameter -> parameter.getArray())
        .map(NDArray::toFloatArray)
        .toList();
  }
}
