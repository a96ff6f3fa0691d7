package io.ctxpool.spark;

import static io.ctxpool.DType.I32;
import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.spark.Jobs.tasks;
import static io.ctxpool.spark.Jobs.together;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.FaultyRuntimes;
import io.ctxpool.Lease;
import io.ctxpool.examples.spark.SparkTraining;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CyclicBarrier;
import org.apache.spark.SparkConf;
import org.apache.spark.SparkException;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.resource.ResourceInformation;
import org.junit.jupiter.api.Order;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** Spark in the driver's own process, where it schedules no GPUs; and mistakes in using it. */
@Order(4)
class LocalModeTest {
  private static final CyclicBarrier bothHoldLeases = new CyclicBarrier(2);
  private static volatile GpuTask escaped;

  @TempDir Path folder;

  @Test
  void theExampleRuns() throws IOException {
    Sparks.stopCluster();
    Properties properties = (Properties) System.getProperties().clone();
    PrintStream out = System.out;
    ByteArrayOutputStream printed = new ByteArrayOutputStream();
    try {
      System.setProperty("spark.master", "local[4]");
      System.setProperty("spark.ui.enabled", "false");
      System.setOut(new PrintStream(printed, true, UTF_8));
      SparkTraining.main(new String[] {folder.toString()});
    } finally {
      System.setOut(out);
      System.setProperties(properties);
    }
    String output = printed.toString(UTF_8);
    assertTrue(output.matches("(?s).*step 8, set 2\n.*held-out accuracy: 9[5-9].*"), output);
  }

  @Test
  void aLaterJobResumesOnOtherDevicesAndReportsDamage() throws IOException {
    String directory = folder.toString();
    try (JavaSparkContext spark = Sparks.local("spark.ctxpool.backend=host")) {
      together(
              spark,
              2,
              partition -> {
                StageCheckpointsTest.write(GpuTask.current(), 10 + partition);
                return GpuTask.current().resume(Path.of(directory)).save();
              })
          .collect();
    }
    try (JavaSparkContext spark =
        Sparks.local("spark.ctxpool.backend=host", "spark.ctxpool.hostDevices=2")) {
      var resume =
          together(
              spark,
              2,
              partition -> {
                GpuTask task = GpuTask.current();
                task.resume(Path.of(directory));
                return StageCheckpointsTest.read(task) + " on " + task.device().index();
              });
      assertEquals(List.of("10 on 0", "11 on 1"), resume.collect());

      Files.writeString(folder.resolve("part-00001/gen-00000001/manifest.json"), "rot");
      assertFails(SparkException.class, resume::collect, "partition 1 of set 1", "manifest.json");
    }
  }

  @Test
  void tasksThatShareADeviceAreSeparateOwners() {
    try (JavaSparkContext spark = Sparks.local("spark.ctxpool.devices=0")) {
      List<Long> streams =
          tasks(
                  spark,
                  2,
                  unused -> {
                    try (Lease ctx = GpuTask.current().acquire()) {
                      bothHoldLeases.await();
                      return ctx.streamHandle();
                    }
                  })
              .collect();
      assertNotEquals(streams.get(0), streams.get(1));
    }
  }

  @Test
  void misuseIsNamedAndTheRuntimeClosesWithSpark() {
    assertFails(IllegalStateException.class, GpuTask::current, "not running a Spark task");
    try (JavaSparkContext spark = Sparks.local()) {
      tasks(
              spark,
              1,
              unused -> {
                escaped = GpuTask.current();
                assertFails(IllegalStateException.class, escaped::barrier, "not in a barrier");
                return true;
              })
          .collect();
      assertFails(IllegalStateException.class, escaped::acquire, "has ended");
      assertFails(IllegalStateException.class, () -> escaped.allocate(I32, 1), "has ended");
      assertEquals(0, escaped.device().usedBytes());
    }
    assertFails(IllegalStateException.class, () -> escaped.runtime().scope("late"), "closed");
  }

  @ParameterizedTest
  @CsvSource({
    "spark.plugins=, to spark.plugins",
    "spark.ctxpool.memoryLimt=1g, memoryLimt",
    "spark.ctxpool.nativeDir=/var/tmp, spark.executorEnv.CTXPOOL_NATIVE_DIR",
    "spark.ctxpool.contexts=few, spark.ctxpool.contexts must be a number"
  })
  void aBadSettingReachesTheDriver(String setting, String words) {
    try (JavaSparkContext spark = Sparks.local(setting)) {
      assertFails(
          SparkException.class,
          tasks(spark, 1, unused -> GpuTask.current().toString())::collect,
          words);
    }
  }

  @Test
  void gpusThatCannotBeMatchedWithSparksAreRefused() {
    SparkConf conf = new SparkConf().set("spark.ctxpool.devices", "1");
    assertFails(IllegalArgumentException.class, () -> settings(conf, "GPU-8f6d"), "GPU-8f6d");
    assertFails(IllegalArgumentException.class, () -> settings(conf, "0"), "Spark assigns");
  }

  private static ExecutorSettings settings(SparkConf conf, String address) {
    return new ExecutorSettings(
        conf, Map.of("gpu", new ResourceInformation("gpu", new String[] {address})));
  }

  @Test
  void aPoisonedDeviceFailsTasksButLeavesTheApplicationRunning() {
    try (JavaSparkContext spark =
        Sparks.local(
            "spark.plugins=" + FaultyPlugin.class.getName(), "spark.ctxpool.backend=host")) {
      assertFails(
          SparkException.class,
          tasks(
                  spark,
                  1,
                  unused -> {
                    FaultyRuntimes.poison(GpuTask.current().device());
                    return GpuTask.current().acquire().toString();
                  })
              ::collect,
          "FatalDeviceException");
      assertEquals(List.of(0), tasks(spark, 1, partition -> partition).collect());
    }
  }
}
