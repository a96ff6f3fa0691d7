package io.ctxpool.djl.bench;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import ai.djl.util.Utils;
import io.ctxpool.Backend;
import io.ctxpool.CheckpointResult;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Scope;
import io.ctxpool.djl.ScopedTrainer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;

/**
 * Times a training step in a scope against plain DJL's, and what training loses to a checkpoint
 * against what it loses to {@code Model.save}. The model is a stack of square layers under Adam.
 *
 * <p>Arguments: the MiB of parameters and moments (1152), the batch size (512), and the folder to
 * write under (the temporary one).
 */
public final class TrainingBenchmark {
  private static final int LAYERS = 24;
  private static final int STEPS = 10;
  private static final int ROUNDS = 15;
  private static final int SAVES = 7;

  interface Timed {
    void run() throws Exception;
  }

  private final Trainer plain;
  private final ScopedTrainer scoped;
  private final Scope scope;
  private final Dataset data;

  private TrainingBenchmark(Trainer plain, ScopedTrainer scoped, Scope scope, Dataset data) {
    this.plain = plain;
    this.scoped = scoped;
    this.scope = scope;
    this.data = data;
  }

  public static void main(String[] args) throws Exception {
    long mebibytes = args.length > 0 ? Long.parseLong(args[0]) : 1152;
    int batch = args.length > 1 ? Integer.parseInt(args[1]) : 512;
    if (mebibytes < 1 || batch < 1) {
      throw new IllegalArgumentException("the MiB and the batch size must be at least 1");
    }
    Path parent = Path.of(args.length > 2 ? args[2] : System.getProperty("java.io.tmpdir"));
    int width = width(mebibytes);

    Path folder = Files.createTempDirectory(parent, "djl-benchmark");
    try (GpuRuntime gpu = GpuRuntime.builder().devices(0).open();
        ContextPool pool = gpu.limitedPool(1, 1)) {
      Device device = gpu.backend() == Backend.CUDA ? Device.gpu() : Device.cpu();
      Scope scope = gpu.scope("model");
      try (Model plainModel = model(device, width);
          Model scopedModel = model(device, width);
          Trainer plain = plainModel.newTrainer(config(device));
          ScopedTrainer scoped = ScopedTrainer.open(scope, pool, scopedModel, config(device))) {
        plain.initialize(new Shape(batch, width));
        scoped.initialize(new Shape(batch, width));
        System.out.printf(
            "%s: %d layers of %d, batches of %d, %d MiB of state%n",
            gpu.device(0).name(), LAYERS, width, batch, scope.sizeBytes() >> 20);
        TrainingBenchmark benchmark =
            new TrainingBenchmark(
                plain, scoped, scope, data(plain.getManager(), width, batch, STEPS));
        benchmark.compareSteps();
        benchmark.compareSaves(folder);
      }
    } finally {
      Utils.deleteQuietly(folder);
    }
  }

  private void compareSteps() throws Exception {
    plainEpoch();
    scopedEpoch();
    double[] plainTimes = new double[ROUNDS];
    double[] scopedTimes = new double[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
      plainTimes[round] = millis(this::plainEpoch) / STEPS;
      scopedTimes[round] = millis(this::scopedEpoch) / STEPS;
    }
    report("a step, plain DJL", plainTimes);
    report("a step, in a scope", scopedTimes);
    System.out.printf("=> %.3f of plain DJL's rate%n", median(plainTimes) / median(scopedTimes));
  }

  /**
   * A checkpoint costs the call that takes the snapshot, and whatever its writing takes from the
   * steps that follow. So this times all of the training until the data is durable.
   */
  private void compareSaves(Path folder) throws Exception {
    scope.checkpoint(folder.resolve("checkpoints"));
    double[] calls = new double[SAVES];
    double[] losses = new double[SAVES];
    double[] saves = new double[SAVES];
    for (int round = 0; round < SAVES; round++) {
      double undisturbed =
          median(millis(this::scopedEpoch), millis(this::scopedEpoch), millis(this::scopedEpoch));
      long start = System.nanoTime();
      CompletableFuture<CheckpointResult> durable =
          scope.checkpointAsync(folder.resolve("checkpoints"));
      calls[round] = (System.nanoTime() - start) / 1e6;
      int epochs = 0;
      do {
        scopedEpoch();
        epochs++;
      } while (!durable.isDone());
      losses[round] = (System.nanoTime() - start) / 1e6 - epochs * undisturbed;
      System.out.printf("  %d steps beside %s%n", epochs * STEPS, durable.join());

      saves[round] = millis(() -> plain.getModel().save(folder.resolve("saves"), "model"));
      Utils.deleteQuietly(folder.resolve("saves"));
    }
    report("Model.save, parameters only", saves);
    report("checkpointAsync, the call", calls);
    report("checkpointAsync, lost until durable", losses);
    System.out.printf(
        "=> %.4f of Model.save for the call, and %.4f in all%n",
        median(calls) / median(saves), median(losses) / median(saves));
  }

  private void plainEpoch() throws Exception {
    EasyTrain.fit(plain, 1, data, null);
    await(plain);
  }

  private void scopedEpoch() throws Exception {
    scoped.fit(scoped.epochs() + 1, data, null);
    await(scoped);
  }

  /** Reading a weight back waits for the steps, and shows that they have not diverged. */
  static void await(Trainer trainer) {
    NDArray weight = trainer.getModel().getBlock().getParameters().valueAt(0).getArray();
    try (NDManager scratch = trainer.getManager().newSubManager()) {
      if (!Float.isFinite(weight.get(scratch, 0, 0).getFloat())) {
        throw new IllegalStateException("the training has diverged");
      }
    }
  }

  /** A weight and its two moments take 12 bytes. */
  static int width(long mebibytes) {
    return (int) Math.ceil(Math.sqrt((mebibytes << 20) / (12.0 * LAYERS)) / 64) * 64;
  }

  static Model model(Device device, int width) {
    SequentialBlock layers = new SequentialBlock();
    for (int layer = 0; layer < LAYERS; layer++) {
      layers.add(Linear.builder().setUnits(width).build()).add(Activation::tanh);
    }
    Model model = Model.newInstance("model", device);
    model.setBlock(layers);
    return model;
  }

  static DefaultTrainingConfig config(Device device) {
    return new DefaultTrainingConfig(Loss.l2Loss())
        .optOptimizer(Optimizer.adam().optLearningRateTracker(Tracker.fixed(1e-5f)).build())
        .optDevices(new Device[] {device});
  }

  static Dataset data(NDManager manager, int width, int batch, int steps) {
    NDArray x = manager.randomNormal(new Shape((long) steps * batch, width));
    return new ArrayDataset.Builder()
        .setData(x)
        .optLabels(x.tanh())
        .setSampling(batch, /* random= */ false)
        .build();
  }

  static double millis(Timed work) throws Exception {
    long start = System.nanoTime();
    work.run();
    return (System.nanoTime() - start) / 1e6;
  }

  private static double median(double... values) {
    return Arrays.stream(values).sorted().toArray()[values.length / 2];
  }

  static void report(String what, double[] times) {
    System.out.printf(
        "%-36s %9.2f ms (%.2f to %.2f)%n",
        what,
        median(times),
        Arrays.stream(times).min().orElseThrow(),
        Arrays.stream(times).max().orElseThrow());
  }
}
