package io.ctxpool.djl.example;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.nn.norm.Dropout;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.translate.TranslateException;
import io.ctxpool.Backend;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Scope;
import io.ctxpool.djl.ScopedTrainer;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Random;

/** Teaches a small network to tell two rings apart. Kill it and run it again, and it carries on. */
public final class Rings {
  private static final int POINTS = 512;
  private static final int BATCH = 64;

  /** How many batches an earlier run had done, and how good the model is at the end. */
  public record Outcome(long resumedAt, float loss, float accuracy) {}

  private Rings() {}

  /** Takes the checkpoint directory and the number of epochs. */
  public static void main(String[] args) throws IOException, TranslateException {
    // Otherwise DJL looks for AWS when it starts, and reports its use if it is there.
    System.setProperty("ai.djl.offline", "true");
    Path directory = Path.of(args.length > 0 ? args[0] : "build/djl-example");
    System.out.println(train(directory, args.length > 1 ? Integer.parseInt(args[1]) : 2000));
  }

  /** Trains until this many epochs are done, counting those of earlier runs. */
  public static Outcome train(Path directory, int epochs) throws IOException, TranslateException {
    Engine.getInstance().setRandomSeed(1);
    try (GpuRuntime gpu = GpuRuntime.builder().devices(0).open();
        ContextPool pool = gpu.limitedPool(1, 1);
        Model model =
            Model.newInstance(
                "rings", gpu.backend() == Backend.CUDA ? Device.gpu() : Device.cpu())) {
      model.setBlock(
          new SequentialBlock()
              .add(Linear.builder().setUnits(32).build())
              .add(BatchNorm.builder().build())
              .add(Activation::relu)
              .add(Dropout.builder().optRate(0.1f).build())
              .add(Linear.builder().setUnits(2).build()));
      Tracker rate = Tracker.factor().setBaseValue(0.01f).setFactor(0.999f).build();
      DefaultTrainingConfig config =
          new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
              .optOptimizer(Optimizer.adam().optLearningRateTracker(rate).build())
              .optDevices(new Device[] {model.getNDManager().getDevice()});
      NDList rings = rings(model.getNDManager());
      Dataset dataset =
          new ArrayDataset.Builder()
              .setData(rings.get(0))
              .optLabels(rings.get(1))
              .setSampling(BATCH, /* random= */ true)
              .build();

      Scope scope = gpu.scope("rings");
      try (ScopedTrainer trainer = ScopedTrainer.open(scope, pool, model, config)) {
        trainer.initialize(new Shape(BATCH, 2));
        scope.restoreIfPresent(directory);
        long resumedAt = trainer.batches();
        System.out.println("Starting after " + trainer.epochs() + " of " + epochs + " epochs");

        scope.checkpointEvery(directory, Duration.ofSeconds(1));
        scope.checkpointOnShutdown(directory, Duration.ofSeconds(10));
        trainer.fit(epochs, dataset, null);
        scope.checkpoint(directory);

        NDList scores = trainer.evaluate(new NDList(rings.get(0)));
        NDArray right = scores.head().argMax(1).eq(rings.get(1));
        float loss = trainer.getLoss().evaluate(new NDList(rings.get(1)), scores).getFloat();
        return new Outcome(resumedAt, loss, (float) right.countNonzero().getLong() / POINTS);
      }
    }
  }

  /** Points near circles of radius 1 and 2, and which circle each is near. */
  private static NDList rings(NDManager manager) {
    Random random = new Random(1);
    float[][] points = new float[POINTS][];
    long[] labels = new long[POINTS];
    for (int i = 0; i < POINTS; i++) {
      labels[i] = i % 2;
      double radius = 1 + i % 2 + 0.1 * random.nextGaussian();
      double angle = 2 * Math.PI * random.nextDouble();
      points[i] =
          new float[] {(float) (radius * Math.cos(angle)), (float) (radius * Math.sin(angle))};
    }
    return new NDList(manager.create(points), manager.create(labels));
  }
}
