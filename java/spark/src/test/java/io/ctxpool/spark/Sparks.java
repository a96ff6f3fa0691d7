package io.ctxpool.spark;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import java.io.IOException;
import java.io.InputStream;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.Map;
import java.util.stream.Stream;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;

/** Starts Spark on loopback. A JVM has one at a time, and a cluster is slow to start. */
final class Sparks {
  /** The tasks that the cluster runs at once: two on each of two executors. */
  static final int SLOTS = 4;

  static final Path HOME = Path.of(System.getenv("SPARK_HOME"));

  private static JavaSparkContext cluster;

  private Sparks() {}

  /**
   * The shared cluster. Its worker discovers four host devices, gives each executor process two of
   * them, and replaces one that ends. Each device has one context.
   */
  static synchronized JavaSparkContext cluster() throws IOException {
    if (cluster == null) {
      Path discovery =
          script(
              HOME.resolve("discover"),
              "#!/bin/sh\nCTXPOOL_BACKEND=host CTXPOOL_HOST_DEVICES=4 exec '%s'\n"
                  .formatted(discoveryScript(HOME)));
      cluster =
          startCluster(
              "local-cluster[1,4,1024]",
              "spark.plugins=" + FaultyPlugin.class.getName(),
              "spark.worker.resource.gpu.amount=4",
              "spark.worker.resource.gpu.discoveryScript=" + discovery,
              "spark.executor.resource.gpu.amount=2",
              "spark.task.resource.gpu.amount=1",
              "spark.ctxpool.backend=host",
              "spark.ctxpool.hostDevices=4");
    }
    return cluster;
  }

  /**
   * A cluster for the caller to close. Two workers each discover this machine's GPU, and each one's
   * executor runs two tasks on it.
   */
  static JavaSparkContext gpuCluster() throws IOException {
    stopCluster();
    return startCluster(
        "local-cluster[2,2,1024]",
        "spark.worker.resource.gpu.amount=1",
        "spark.worker.resource.gpu.discoveryScript=" + discoveryScript(HOME),
        "spark.executor.resource.gpu.amount=1",
        "spark.task.resource.gpu.amount=0.5",
        "spark.ctxpool.backend=" + System.getenv("CTXPOOL_BACKEND"));
  }

  /** A cluster of one executor with these environment variables, for the caller to close. */
  static JavaSparkContext clusterWith(Map<String, String> variables) {
    stopCluster();
    Stream<String> settings = variables.entrySet().stream().map(it -> "spark.executorEnv." + it);
    return startCluster(
        "local-cluster[1,2,1024]",
        Stream.concat(settings, Stream.of("spark.ctxpool.backend=host")).toArray(String[]::new));
  }

  /** A Spark of two threads in this JVM, for the caller to close. Settings are KEY=VALUE. */
  static JavaSparkContext local(String... settings) {
    stopCluster();
    return start("local[2]", settings);
  }

  static synchronized void stopCluster() {
    if (cluster != null) {
      cluster.close();
      cluster = null;
    }
  }

  /** Unpacks the discovery script from the jar. */
  static Path discoveryScript(Path folder) throws IOException {
    String name = "ctxpool-discover-gpus.sh";
    try (InputStream in = CtxpoolPlugin.class.getResourceAsStream("/" + name)) {
      return script(folder.resolve(name), new String(in.readAllBytes(), UTF_8));
    }
  }

  static Path script(Path file, String text) throws IOException {
    return Files.setPosixFilePermissions(
        Files.writeString(file, text), PosixFilePermissions.fromString("rwx------"));
  }

  private static JavaSparkContext startCluster(String master, String... settings) {
    Stream<String> common =
        Stream.of(
            "spark.jars=" + System.getProperty("test.submitted"),
            "spark.executor.cores=2",
            "spark.executor.memory=512m",
            "spark.executor.extraJavaOptions=" + executorFlags(),
            "spark.scheduler.barrier.maxConcurrentTasksCheck.interval=1s",
            "spark.ctxpool.memoryLimit=64m",
            "spark.ctxpool.contexts=1");
    return start(master, Stream.concat(common, Stream.of(settings)).toArray(String[]::new));
  }

  private static JavaSparkContext start(String master, String... settings) {
    SparkConf conf =
        new SparkConf()
            .setMaster(master)
            .setAppName("test")
            .set("spark.plugins", CtxpoolPlugin.class.getName())
            .set("spark.ui.enabled", "false")
            .set("spark.master.rest.enabled", "false")
            .set("spark.driver.host", "127.0.0.1")
            .set("spark.metrics.conf.*.sink.jmx.class", "org.apache.spark.metrics.sink.JmxSink");
    Stream.of(settings).map(pair -> pair.split("=", 2)).forEach(pair -> conf.set(pair[0], pair[1]));
    return new JavaSparkContext(conf);
  }

  /** Executors find the native library, and have their JNI calls checked, as this JVM does. */
  private static String executorFlags() {
    return ManagementFactory.getRuntimeMXBean().getInputArguments().stream()
        .filter(flag -> flag.matches("-XX:.*|-Xcheck.*|-Djava.library.path=.*"))
        .map(flag -> '"' + flag + '"')
        .collect(joining(" "));
  }
}
