package io.ctxpool.spark;

import static io.ctxpool.DType.I32;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.spark.Jobs.together;
import static io.ctxpool.spark.Jobs.until;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.CheckpointException;
import io.ctxpool.CheckpointOptions;
import io.ctxpool.Checkpoints;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Generation;
import io.ctxpool.Lease;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.OptionalLong;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.spark.SparkException;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaSparkContext;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Order;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Sets of checkpoints, saved and resumed by executor processes. */
@Order(2)
class StageCheckpointsTest {
  @TempDir Path folder;
  private JavaSparkContext spark;

  @BeforeEach
  void connect() throws IOException {
    spark = Sparks.cluster();
  }

  @Test
  void aRetryResumesFromTheLastCompleteSetWhichRetentionHasSpared() throws IOException {
    String directory = folder.toString();
    List<Integer> resumedWith =
        together(spark, 2, partition -> failWhileSavingOnce(Path.of(directory), partition))
            .repartition(1)
            .collect();
    assertEquals(List.of(10, 11), resumedWith.stream().sorted().toList());

    // Only the last two sets are left: nothing of the first, nor of the one that failed.
    assertEquals(List.of(5L, 6L), generations(folder.resolve("part-00000")));
    assertEquals(List.of(2L, 3L), generations(folder.resolve("part-00001")));
    assertEquals(
        List.of("part-00000", "part-00001", "set-00000002", "set-00000003"),
        SetDirectoryTest.names(folder));

    assertFails(
        SparkException.class,
        together(spark, 1, unused -> GpuTask.current().resume(Path.of(directory)).save())::collect,
        "saved by 2 partitions, but this stage has 1");
  }

  private static int failWhileSavingOnce(Path directory, int partition) throws Exception {
    GpuTask task = GpuTask.current();
    StageCheckpoints checkpoints = task.resume(directory);
    Path first = directory.resolve("part-00000");
    if (TaskContext.get().stageAttemptNumber() > 0) {
      assertEquals(OptionalLong.of(1), checkpoints.restored());
      int value = read(task);
      assertEquals(2, checkpoints.save());
      assertEquals(3, checkpoints.save());
      for (String name : List.of("restores", "saves", "stall", "bytesWritten")) {
        assertTrue(Jobs.metrics().get("checkpoints." + name) > 0, name);
      }
      return value;
    }

    assertFalse(checkpoints.restored().isPresent());
    write(task, 10 + partition);
    try (Lease held = task.acquire()) {
      assertFails(IllegalStateException.class, checkpoints::save, "1 lease");
    }
    AtomicBoolean told = new AtomicBoolean();
    assertEquals(1, checkpoints.save(options -> options.keep(false).progress(p -> told.set(true))));
    assertTrue(told.get());
    write(task, 20 + partition);
    if (partition == 0) {
      CheckpointOptions strict = CheckpointOptions.builder().retain(1).build();
      task.scope().checkpoint(first, strict);
      task.scope().checkpoint(first, strict);
      return (int) checkpoints.save();
    }
    until(() -> generations(first).contains(4L));
    throw new IOException("partition 0 has committed its part of set 2, and this one never will");
  }

  @Test
  void aDirectoryThatIsNotSharedIsRefusedAtTheFirstSave() {
    String directory = folder.toString();
    together(
            spark,
            2,
            partition -> {
              GpuTask task = GpuTask.current();
              write(task, 1);
              StageCheckpoints checkpoints = task.resume(Path.of(directory, "disk" + partition));
              assertFails(CheckpointException.class, checkpoints::save, "the same directory");
              return true;
            })
        .collect();
    assertEquals(0, new SetDirectory(folder.resolve("disk0")).newest());
  }

  private static List<Long> generations(Path part) {
    return Checkpoints.generations(part).stream().map(Generation::number).toList();
  }

  static void write(GpuTask task, int value) {
    DeviceBuffer buffer = task.getOrAllocate("value", I32, 1);
    try (Lease ctx = task.acquire()) {
      ctx.upload(buffer, new int[] {value});
    }
  }

  static int read(GpuTask task) {
    DeviceBuffer buffer = task.scope().buffer("value");
    assertEquals(task.device(), buffer.device());
    int[] value = new int[1];
    try (Lease ctx = task.acquire()) {
      ctx.download(buffer, value);
    }
    return value[0];
  }
}
