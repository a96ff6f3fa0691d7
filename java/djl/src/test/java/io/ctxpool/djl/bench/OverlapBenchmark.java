package io.ctxpool.djl.bench;

import static io.ctxpool.djl.bench.TrainingBenchmark.millis;
import static io.ctxpool.djl.bench.TrainingBenchmark.report;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.dataset.Dataset;
import ai.djl.util.Utils;
import io.ctxpool.Backend;
import io.ctxpool.CheckpointOptions;
import io.ctxpool.CheckpointResult;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Scope;
import io.ctxpool.SnapshotTier;
import io.ctxpool.djl.ScopedTrainer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.concurrent.CompletableFuture;

/**
 * What {@link TrainingBenchmark}'s model loses to a checkpoint that has no room on the device.
 *
 * <p>Arguments: the MiB of parameters and moments (8192), the batch size (2048), and the folder to
 * write under (/dev/shm).
 */
public final class OverlapBenchmark {
  private static final int ROUNDS = 7;

  private OverlapBenchmark() {}

  public static void main(String[] args) throws Exception {
    int width = TrainingBenchmark.width(args.length > 0 ? Long.parseLong(args[0]) : 8192);
    int batch = args.length > 1 ? Integer.parseInt(args[1]) : 2048;
    Path folder = Files.createTempDirectory(Path.of(args.length > 2 ? args[2] : "/dev/shm"), "djl");
    try (GpuRuntime gpu = GpuRuntime.builder().devices(0).open()) {
      Device device = gpu.backend() == Backend.CUDA ? Device.gpu() : Device.cpu();
      Scope scope = gpu.scope("model");
      try (Model model = TrainingBenchmark.model(device, width);
          ScopedTrainer trainer =
              ScopedTrainer.open(
                  scope, gpu.limitedPool(1, 1), model, TrainingBenchmark.config(device))) {
        trainer.initialize(new Shape(batch, width));
        Dataset data = TrainingBenchmark.data(trainer.getManager(), width, batch, 1);
        gpu.reservePinned(scope.sizeBytes() + scope.sizeBytes() / 32);
        System.out.printf("%s: %d MiB of state%n", gpu.device(0).name(), scope.sizeBytes() >> 20);
        measure(
            scope,
            folder.resolve("checkpoints"),
            () -> {
              trainer.fit(trainer.epochs() + 1, data, null);
              TrainingBenchmark.await(trainer);
            });
      }
    } finally {
      Utils.deleteQuietly(folder);
    }
  }

  private static void measure(Scope scope, Path directory, TrainingBenchmark.Timed step)
      throws Exception {
    CheckpointOptions noRoom = CheckpointOptions.builder().deviceSnapshotLimit(0).build();
    double[][] times = new double[4][1 + ROUNDS];
    for (int round = 0; round <= ROUNDS; round++) {
      Utils.deleteQuietly(directory);
      step.run();
      double plain = millis(step);
      long start = System.nanoTime();
      CompletableFuture<CheckpointResult> durable = scope.checkpointAsync(directory, noRoom);
      times[0][round] = plain;
      times[1][round] = (System.nanoTime() - start) / 1e6;
      step.run();
      times[2][round] = (System.nanoTime() - start) / 1e6 - plain;
      int steps = 1;
      for (; !durable.isDone(); steps++) {
        step.run();
      }
      times[3][round] = (System.nanoTime() - start) / 1e6 - steps * plain;
      if (durable.join().tier() != SnapshotTier.PINNED) {
        throw new IllegalStateException("expected a pinned snapshot: " + durable.join());
      }
    }
    String[] names = {"a step", "the call", "lost by the next step", "lost until durable"};
    for (int i = 0; i < names.length; i++) {
      report(names[i], Arrays.copyOfRange(times[i], 1, 1 + ROUNDS));
    }
  }
}
