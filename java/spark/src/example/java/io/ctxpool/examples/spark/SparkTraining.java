package io.ctxpool.examples.spark;

import static io.ctxpool.DType.F32;
import static io.ctxpool.examples.Digits.CLASSES;
import static io.ctxpool.examples.Digits.FEATURES;

import io.ctxpool.Checkpointable;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GemmOptions;
import io.ctxpool.Lease;
import io.ctxpool.Location;
import io.ctxpool.examples.Digits;
import io.ctxpool.spark.BarrierStage;
import io.ctxpool.spark.CtxpoolPlugin;
import io.ctxpool.spark.GpuTask;
import io.ctxpool.spark.StageCheckpoints;
import java.io.IOException;
import java.io.Serializable;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.Iterator;
import java.util.List;
import java.util.stream.IntStream;
import org.apache.spark.SparkConf;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.java.function.VoidFunction;

/**
 * Trains the digits classifier as a barrier stage of four partitions. Kill an executor at any
 * moment, or the whole job and run it again: it ends with the very same weights.
 */
public final class SparkTraining {
  private static final int PARTITIONS = 4;
  private static final int STEPS = 9;
  private static final int STEPS_PER_CHECKPOINT = 4;
  private static final int BATCH = 40;
  private static final int TRAINING_IMAGES = PARTITIONS * STEPS * BATCH;
  private static final float RIDGE = 1;

  private SparkTraining() {}

  /** The trained weights, and how they do on the images that were held out. */
  @SuppressWarnings("ArrayRecordComponent")
  public record Model(float[] weights, double accuracy) implements Serializable {}

  /** One partition's xᵀx and xᵀy. */
  @SuppressWarnings("ArrayRecordComponent")
  private record Sums(int partition, float[] xx, float[] xy) implements Serializable {}

  /** The one argument is the checkpoint directory, which all the executors share. */
  public static void main(String[] args) throws IOException {
    if (args.length != 1) {
      throw new IllegalArgumentException("give one argument: the checkpoint directory");
    }
    SparkConf conf =
        new SparkConf()
            .setAppName("digits")
            .setIfMissing("spark.plugins", CtxpoolPlugin.class.getName());
    try (JavaSparkContext spark = new JavaSparkContext(conf)) {
      Model model = train(spark, Location.of(args[0]), line -> System.out.println(line));
      System.out.printf("held-out accuracy: %.1f%%%n", 100 * model.accuracy());
    }
  }

  /** Starts afresh or carries on. {@code log} is called in the executors. */
  public static Model train(JavaSparkContext spark, Location checkpoints, VoidFunction<String> log)
      throws IOException {
    String directory = checkpoints.toString();
    Digits digits = Digits.load();
    Digits heldOut = digits.slice(TRAINING_IMAGES, digits.size() - TRAINING_IMAGES);
    List<Digits> shares =
        IntStream.range(0, PARTITIONS)
            .mapToObj(partition -> digits.slice(partition * STEPS * BATCH, STEPS * BATCH))
            .toList();

    return BarrierStage.mapPartitions(
            spark.parallelize(shares, PARTITIONS),
            share -> List.of(learn(share.next(), Location.of(directory), log)).iterator())
        // Spark retries a barrier stage only if a shuffle follows it.
        .repartition(1)
        .mapPartitions(sums -> List.of(solve(sums, heldOut)).iterator())
        .collect()
        .get(0);
  }

  private static Sums learn(Digits share, Location directory, VoidFunction<String> log)
      throws Exception {
    int partition = TaskContext.get().partitionId();
    GpuTask task = GpuTask.current();
    DeviceBuffer xx = task.getOrAllocate("xx", F32, FEATURES, FEATURES);
    DeviceBuffer xy = task.getOrAllocate("xy", F32, FEATURES, CLASSES);
    Steps steps = new Steps();
    task.scope().register("steps", steps);
    StageCheckpoints checkpoints = task.resume(directory);
    log.call("partition %d starts after step %d".formatted(partition, steps.done));

    DeviceBuffer x = task.allocate(F32, BATCH, FEATURES);
    DeviceBuffer y = task.allocate(F32, BATCH, CLASSES);
    GemmOptions addTransposed = GemmOptions.builder().transposeA(true).beta(1).build();
    while (steps.done < STEPS) {
      Digits batch = share.slice(steps.done * BATCH, BATCH);
      float[] features = batch.features();
      task.acquire()
          .step(
              ctx -> {
                ctx.upload(x, features);
                ctx.upload(y, batch.targets());
                ctx.blas().gemm(x, x, xx, addTransposed);
                ctx.blas().gemm(x, y, xy, addTransposed);
                steps.done++;
              });
      String saved = steps.done % STEPS_PER_CHECKPOINT == 0 ? ", set " + checkpoints.save() : "";
      log.call("partition %d: step %d%s".formatted(partition, steps.done, saved));
    }
    try (Lease ctx = task.acquire()) {
      return new Sums(partition, download(ctx, xx), download(ctx, xy));
    }
  }

  private static final class Steps implements Checkpointable {
    int done;

    @Override
    public byte[] save() {
      return ByteBuffer.allocate(Integer.BYTES).putInt(done).array();
    }

    @Override
    public void restore(byte[] state) {
      done = ByteBuffer.wrap(state).getInt();
    }
  }

  /** Solves (xᵀx + ridge·I)·weights = xᵀy. The task's end closes its buffers. */
  private static Model solve(Iterator<Sums> shuffled, Digits heldOut) {
    List<Sums> parts = new ArrayList<>();
    shuffled.forEachRemaining(parts::add);
    parts.sort(Comparator.comparingInt(Sums::partition)); // Rounding depends on the order.
    float[] ridge = new float[FEATURES * FEATURES];
    IntStream.range(0, FEATURES).forEach(i -> ridge[i * FEATURES + i] = RIDGE);

    GpuTask task = GpuTask.current();
    try (Lease ctx = task.acquire()) {
      DeviceBuffer xx = upload(task, ridge, FEATURES);
      DeviceBuffer xy = task.allocate(F32, FEATURES, CLASSES);
      for (Sums part : parts) {
        ctx.blas().axpy(1, upload(task, part.xx(), FEATURES), xx);
        ctx.blas().axpy(1, upload(task, part.xy(), CLASSES), xy);
      }
      DeviceBuffer weights = task.allocate(F32, FEATURES, CLASSES);
      ctx.solver().cholesky(xx, xx);
      ctx.solver().choleskySolve(xx, xy, weights);

      DeviceBuffer scores = task.allocate(F32, heldOut.size(), CLASSES);
      ctx.blas().gemm(upload(task, heldOut.features(), FEATURES), weights, scores);
      return new Model(download(ctx, weights), heldOut.accuracy(download(ctx, scores)));
    }
  }

  private static DeviceBuffer upload(GpuTask task, float[] values, int columns) {
    DeviceBuffer matrix = task.allocate(F32, values.length / columns, columns);
    try (Lease ctx = task.acquire()) {
      ctx.upload(matrix, values);
    }
    return matrix;
  }

  private static float[] download(Lease ctx, DeviceBuffer buffer) {
    float[] values = new float[(int) buffer.elements()];
    ctx.download(buffer, values);
    return values;
  }
}
