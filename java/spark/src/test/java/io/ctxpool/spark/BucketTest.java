package io.ctxpool.spark;

import static io.ctxpool.DType.I32;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.spark.Jobs.together;
import static org.junit.jupiter.api.Assertions.assertEquals;

import io.ctxpool.CheckpointException;
import io.ctxpool.Checkpoints;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Generation;
import io.ctxpool.Location;
import io.ctxpool.Minio;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import org.apache.spark.api.java.JavaSparkContext;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class BucketTest {
  private static final String RUN = "s3://bucket/run/";

  @Test
  void aLaterJobResumesFromTheSetsInABucket(@TempDir Path folder) throws IOException {
    try (Minio minio = new Minio(folder);
        JavaSparkContext spark = Sparks.clusterWith(minio.variables())) {
      assertEquals(
          List.of("0: 0 to set 2, with [1, 2]", "1: 0 to set 2, with [1, 2]"),
          together(spark, 2, partition -> train(partition, 2)).collect());
      assertEquals(
          List.of("0: 2 to set 3, with [2, 3]", "1: 4 to set 3, with [2, 3]"),
          together(spark, 2, partition -> train(partition, 1)).collect());
      assertEquals(List.of(3L), together(spark, 1, unused -> straggle()).collect());
    }
  }

  private static String train(int partition, int steps) {
    GpuTask task = GpuTask.current();
    StageCheckpoints checkpoints = task.resume(Location.of(RUN));
    DeviceBuffer sum = task.getOrAllocate("sum", I32, 1);
    int[] resumed = new int[1];
    task.acquire().step(ctx -> ctx.download(sum, resumed));
    long set = 0;
    for (int step = 1; step <= steps; step++) {
      int[] next = {resumed[0] + step * (partition + 1)};
      task.acquire().step(ctx -> ctx.upload(sum, next));
      set = checkpoints.save();
    }
    List<Generation> left = Checkpoints.generations(Location.of(RUN + "part-0000" + partition));
    return "%d: %d to set %d, with %s"
        .formatted(partition, resumed[0], set, left.stream().map(Generation::number).toList());
  }

  private static long straggle() {
    GpuTask task = GpuTask.current();
    assertFails(
        CheckpointException.class,
        () -> task.resume(Location.of("s3://absent/run")),
        "NoSuchBucket");
    SetDirectory sets = new SetDirectory(Location.of(RUN));
    assertFails(CheckpointException.class, () -> sets.read(1), "this one cannot");
    SetRecord other = new SetRecord(3, List.of(new SetRecord.Part(9, 0)));
    assertFails(CheckpointException.class, () -> sets.commit(other), "from another attempt");
    return sets.newest();
  }
}
