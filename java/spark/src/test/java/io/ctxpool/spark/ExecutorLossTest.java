package io.ctxpool.spark;

import static io.ctxpool.spark.Jobs.until;
import static java.nio.file.StandardOpenOption.APPEND;
import static java.nio.file.StandardOpenOption.CREATE;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.ctxpool.FaultyRuntimes;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Location;
import io.ctxpool.examples.spark.SparkTraining;
import io.ctxpool.examples.spark.SparkTraining.Model;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.locks.LockSupport;
import org.apache.spark.TaskContext;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.java.function.VoidFunction;
import org.apache.spark.util.ShutdownHookManager;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.Order;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import scala.runtime.BoxedUnit;

/** Executor processes that end in the middle of a job. */
@Order(3)
@Timeout(180)
class ExecutorLossTest {
  @TempDir Path folder;

  @AfterAll
  static void stop() {
    Sparks.stopCluster();
  }

  JavaSparkContext cluster() throws IOException {
    return Sparks.cluster();
  }

  VoidFunction<GpuTask> stickyError() {
    return task -> FaultyRuntimes.poison(task.device());
  }

  /** What the driver's log should say of {@link #stickyError}. */
  String cause() {
    return "an injected fault";
  }

  @Test
  void trainingWithAnExecutorKilledMidwayGivesTheUninterruptedWeights() throws Exception {
    JavaSparkContext spark = cluster();
    Model uninterrupted =
        SparkTraining.train(spark, Location.of(folder.resolve("calm")), line -> {});
    assertTrue(uninterrupted.accuracy() > 0.95, "accuracy " + uninterrupted.accuracy());

    Set<Long> before = Jobs.metricsByExecutor(spark).keySet();
    String log = folder.resolve("log").toString();
    Model resumed =
        SparkTraining.train(
            spark,
            Location.of(folder.resolve("killed")),
            line -> {
              int attempt = TaskContext.get().stageAttemptNumber();
              String entry = "%d %d %s\n".formatted(attempt, Jobs.pid(), line);
              Files.writeString(Path.of(log), entry, CREATE, APPEND);
              if (attempt == 0 && line.equals("partition 1: step 6")) {
                new ProcessBuilder("sh", "-c", "kill -KILL " + Jobs.pid()).start().waitFor();
                Thread.sleep(Long.MAX_VALUE);
              }
            });
    assertArrayEquals(uninterrupted.weights(), resumed.weights());

    List<String[]> retried =
        Files.readAllLines(Path.of(log)).stream()
            .filter(line -> !line.startsWith("0 ") && line.contains("starts after"))
            .map(line -> line.split(" ", 3))
            .toList();
    assertEquals(4, retried.size());
    retried.forEach(fields -> assertTrue(fields[2].endsWith("after step 4"), fields[2]));
    assertEquals(
        2,
        retried.stream().filter(fields -> !before.contains(Long.valueOf(fields[1]))).count(),
        "the partitions that resumed in a new process");
  }

  @Test
  void aPoisonedDeviceEndsItsExecutorAndTheTaskIsRetriedOnAnother() throws Exception {
    JavaSparkContext spark = cluster();
    Set<Long> before = Jobs.metricsByExecutor(spark).keySet();
    String pids = folder.toString();
    VoidFunction<GpuTask> stickyError = stickyError();
    int earlier = driverLog().size();

    // One task lets the error fail it. The other never touches the device again, nor ends.
    List<Long> finishedIn =
        Jobs.tasks(
                spark,
                2,
                partition -> {
                  GpuTask task = GpuTask.current();
                  if (TaskContext.get().attemptNumber() == 0) {
                    Files.createFile(Path.of(pids, String.valueOf(Jobs.pid())));
                    until(() -> SetDirectoryTest.names(Path.of(pids)).size() == 2);
                    stickyError.call(task);
                    Thread.sleep(partition == 0 ? 0 : Long.MAX_VALUE);
                  }
                  StageCheckpointsTest.write(task, 7);
                  assertEquals(7, StageCheckpointsTest.read(task));
                  return Jobs.pid();
                })
            .collect();

    for (long poisoned : before) {
      finishedIn.forEach(pid -> assertNotEquals(poisoned, pid));
      until(() -> ProcessHandle.of(poisoned).isEmpty());
    }
    until(() -> count(earlier, ".*exited with code " + ExecutorExit.CODE + ".*") >= 2);
    assertEquals(
        2, count(earlier, ".*Executor \\d+ is ending: device \\d is poisoned.*" + cause() + ".*"));
    assertEquals(
        0, count(earlier, ".*Lost task.*FatalDevice.*"), "its slot was never offered again");
  }

  @Test
  void aTaskThatEndsWhileItsExecutorExitsIsNotReported() throws Exception {
    JavaSparkContext spark = cluster();
    VoidFunction<GpuTask> stickyError = stickyError();
    int earlier = driverLog().size();

    List<Integer> attempts =
        Jobs.tasks(
                spark,
                1,
                partition -> {
                  GpuTask task = GpuTask.current();
                  if (TaskContext.get().attemptNumber() == 0) {
                    CompletableFuture<?> closed = closeFirstAtExit(task.runtime());
                    stickyError.call(task);
                    closed.join();
                  }
                  return TaskContext.get().attemptNumber();
                })
            .collect();

    until(() -> count(earlier, ".*exited with code " + ExecutorExit.CODE + ".*") >= 1);
    assertEquals(List.of(1), attempts);
  }

  /** Holds the exit for a second where the runtime is closed, but the driver is still in reach. */
  private static CompletableFuture<?> closeFirstAtExit(GpuRuntime runtime) {
    CompletableFuture<?> closed = new CompletableFuture<>();
    ShutdownHookManager.addShutdownHook(
        Integer.MAX_VALUE,
        () -> {
          runtime.close();
          closed.complete(null);
          LockSupport.parkNanos(1_000_000_000);
          return BoxedUnit.UNIT;
        });
    return closed;
  }

  private static long count(int skipped, String pattern) throws IOException {
    return driverLog().stream().skip(skipped).filter(line -> line.matches(pattern)).count();
  }

  private static List<String> driverLog() throws IOException {
    return Files.readAllLines(Sparks.HOME.resolve("driver.log"));
  }
}
