package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.nn.norm.Dropout;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import io.ctxpool.ContextPool;
import io.ctxpool.Lease;
import io.ctxpool.Scope;
import java.security.MessageDigest;
import java.util.HexFormat;
import java.util.Map;
import java.util.TreeMap;

/**
 * A small run with all that makes resuming hard: optimizer state, a learning-rate schedule, batch
 * normalisation, dropout, a shuffled dataset and random augmentation.
 */
final class TrainingRun implements AutoCloseable {
  static final Shape INPUT = new Shape(16, 8);
  static final int BATCHES_IN_EPOCH = 5;

  enum Method {
    MOMENTUM,
    ADAM,
    ADAMW;

    Optimizer optimizer(int updatesSoFar) {
      Tracker rate = Tracker.factor().setBaseValue(0.02f).setFactor(0.98f).build();
      return switch (this) {
        case MOMENTUM ->
            Optimizer.sgd()
                .setLearningRateTracker(rate)
                .optMomentum(0.9f)
                .optBeginNumUpdate(updatesSoFar)
                .build();
        case ADAM ->
            Optimizer.adam().optLearningRateTracker(rate).optBeginNumUpdate(updatesSoFar).build();
        case ADAMW ->
            Optimizer.adamW().optLearningRateTracker(rate).optBeginNumUpdate(updatesSoFar).build();
      };
    }
  }

  final Scope scope;
  final Model model;
  final Dataset data;
  final ScopedTrainer trainer;
  private final ContextPool pool;

  /** The seed makes the first weights and the run's random numbers. A restore replaces both. */
  TrainingRun(
      Scope scope,
      ContextPool pool,
      Device device,
      Method method,
      int seed,
      TrainingListener... listeners) {
    this.scope = scope;
    this.pool = pool;
    Engine.getInstance().setRandomSeed(seed);
    model = model(device, /* random= */ true);
    data = data(model.getNDManager(), /* random= */ true);
    trainer =
        ScopedTrainer.open(
            scope,
            pool,
            model,
            config(device, method.optimizer(0)).addTrainingListeners(listeners));
    trainer.initialize(INPUT);
  }

  static Model model(Device device, boolean random) {
    Model model = Model.newInstance("model", device);
    model.setBlock(
        new SequentialBlock()
            // With no bias, which the normalisation would cancel, leaving its gradient to rounding.
            .add(Linear.builder().setUnits(32).optBias(false).build())
            .add(BatchNorm.builder().build())
            .add(Activation::tanh)
            .add(Dropout.builder().optRate(random ? 0.25f : 0).build())
            .add(Linear.builder().setUnits(4).build()));
    return model;
  }

  static Dataset data(NDManager manager, boolean random) {
    NDArray x = manager.arange(BATCHES_IN_EPOCH * 16 * 8f).square().sin().reshape(-1, 8);
    ArrayDataset.Builder data =
        new ArrayDataset.Builder()
            .setData(x)
            .optLabels(x.get(":, :4").argMax(1))
            .setSampling(16, random);
    if (random) {
      data.addTransform(it -> it.add(it.getManager().randomNormal(it.getShape()).mul(0.05f)));
    }
    return data.build();
  }

  static DefaultTrainingConfig config(Device device, Optimizer optimizer) {
    return new DefaultTrainingConfig(Loss.softmaxCrossEntropyLoss())
        .optDevices(new Device[] {device})
        .optOptimizer(optimizer);
  }

  void trainTo(long batches) throws Exception {
    while (trainer.batches() < batches) {
      trainer.nextBatch(
          data,
          batch -> {
            EasyTrain.trainBatch(trainer, batch);
            trainer.step();
          });
    }
  }

  /** Trains to the end of an epoch, and gives {@link #contents}. */
  Map<String, String> finish(int epochs) throws Exception {
    trainer.fit(epochs, data, null);
    return contents();
  }

  /** A digest of every bit of each buffer in the scope. */
  Map<String, String> contents() throws Exception {
    Map<String, String> digests = new TreeMap<>();
    try (Lease ctx = pool.acquire(scope)) {
      for (var named : scope.buffers().entrySet()) {
        byte[] bytes = new byte[(int) named.getValue().sizeBytes()];
        ctx.download(named.getValue(), bytes);
        byte[] digest = MessageDigest.getInstance("SHA-256").digest(bytes);
        digests.put(named.getKey(), HexFormat.of().formatHex(digest, 0, 8));
      }
    }
    return digests;
  }

  @Override
  public void close() {
    try (model) {
      trainer.close();
    }
  }
}
