package io.ctxpool.bench;

import io.ctxpool.GpuRuntime;
import io.ctxpool.Location;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;

/**
 * Saves to MinIO and restores from it, beside s5cmd copying the same shards from and to tmpfs.
 * RUN_MINIO and RUN_S5CMD name the two programs. The server's data is on tmpfs too.
 */
final class BucketSuite {
  private static final String KEY = "benchmark";

  /** s5cmd's settings. The best counts. */
  private static final List<String> SETTINGS =
      List.of(
          "--numworkers 16 cp",
          "--numworkers 64 cp",
          "--numworkers 16 cp --part-size 8 --concurrency 4");

  private final long bytes;
  private final Path folder;
  private final String s5cmd;

  private BucketSuite(long bytes, Path folder, String s5cmd) {
    this.bytes = bytes;
    this.folder = folder;
    this.s5cmd = s5cmd;
  }

  static void run(Bench bench) throws Exception {
    String minio = System.getenv("RUN_MINIO");
    String s5cmd = System.getenv("RUN_S5CMD");
    if (minio == null || s5cmd == null) {
      throw new Folders.Unsuitable("RUN_MINIO and RUN_S5CMD must name those programs");
    }
    long bytes = Shape.bytes(bench.options) / 2;
    Path folder = Folders.inMemory(bench.options, 6 * bytes);
    try (GpuRuntime gpu = GpuRuntime.open();
        Tensors tensors = Tensors.create(gpu, Shape.EQUAL, bytes)) {
      gpu.checkpoint(folder.resolve("local"));
    }
    int port;
    try (ServerSocket free = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
      port = free.getLocalPort();
    }
    Process server = serve(minio, folder, port);
    try (SlowLink far = new SlowLink(port, Duration.ofMillis(20))) {
      BucketSuite suite = new BucketSuite(bytes, folder, s5cmd);
      suite.makeBucket(port);
      bench.row("near", () -> suite.measure("near", port));
      bench.row("far", () -> suite.measure("far, 20 ms more for each request", far.port()));
    } finally {
      Machine.kill(server);
      server.waitFor();
    }
  }

  private static Process serve(String minio, Path folder, int port) throws IOException {
    ProcessBuilder server =
        new ProcessBuilder(
            minio, "server", "--address", "127.0.0.1:" + port, "--certs-dir", "certs", "data");
    server.environment().putAll(Map.of("MINIO_ROOT_USER", KEY, "MINIO_ROOT_PASSWORD", KEY));
    server.environment().putAll(Map.of("MINIO_UPDATE", "off", "MINIO_BROWSER", "off"));
    server.directory(folder.toFile()).redirectErrorStream(true);
    return server.redirectOutput(folder.resolve("log").toFile()).start();
  }

  /** s5cmd keeps trying until the server is up. */
  private void makeBucket(int port) throws Exception {
    client(port, List.of(s5cmd, "mb", "s3://bucket"));
  }

  private void measure(String name, int port) throws Exception {
    double up = Double.MAX_VALUE;
    double down = Double.MAX_VALUE;
    for (String settings : SETTINGS) {
      up = Math.min(up, copy(port, settings, folder + "/local/gen-*/shard-*", "s3://bucket/copy/"));
      down = Math.min(down, copy(port, settings, "s3://bucket/copy/*", folder + "/fetched/"));
      Folders.delete(folder.resolve("fetched"));
      client(port, List.of(s5cmd, "rm", "s3://bucket/*"));
    }
    String said = client(port, Machine.java(List.of(), Client.class, List.of("" + bytes)));
    client(port, List.of(s5cmd, "rm", "s3://bucket/*"));
    double[] ours =
        Arrays.stream(said.substring(said.lastIndexOf("ok ") + 3).split(" ", -1))
            .mapToDouble(Double::parseDouble)
            .toArray();
    Row.of("save " + name, bytes / 1e9 / ours[0], "GB/s")
        .beside("s5cmd", bytes / 1e9 / up)
        .atLeast(0.9)
        .print();
    Row.of("restore " + name, bytes / 1e9 / ours[1], "GB/s")
        .beside("s5cmd", bytes / 1e9 / down)
        .atLeast(0.9)
        .print();
    HostMemory.row("  extra host memory", ours[2]).print();
  }

  /** Less the time that the program takes to start. */
  private double copy(int port, String settings, String from, String to) throws Exception {
    List<String> command = new ArrayList<>(List.of(s5cmd, "--log", "error"));
    command.addAll(List.of(settings.split(" ", -1)));
    command.addAll(List.of(from, to));
    return Timing.seconds(() -> client(port, command))
        - Timing.seconds(() -> client(port, List.of(s5cmd, "version")));
  }

  private static String client(int port, List<String> command) throws Exception {
    ProcessBuilder process = new ProcessBuilder(command);
    String endpoint = "http://127.0.0.1:" + port;
    Map<String, String> variables = process.environment();
    variables.putAll(Map.of("AWS_ENDPOINT_URL", endpoint, "S3_ENDPOINT_URL", endpoint));
    variables.putAll(Map.of("AWS_ACCESS_KEY_ID", KEY, "AWS_SECRET_ACCESS_KEY", KEY));
    variables.put("AWS_REGION", "us-east-1");
    return Machine.output(process);
  }

  /** Prints the seconds of a save and of a restore, each the best of three, and the MiB taken. */
  static final class Client {
    private Client() {}

    public static void main(String[] args) throws Exception {
      double save = Double.MAX_VALUE;
      double restore = Double.MAX_VALUE;
      try (GpuRuntime gpu = GpuRuntime.open();
          Tensors tensors = Tensors.create(gpu, Shape.EQUAL, Long.parseLong(args[0]));
          HostMemory memory = HostMemory.watch()) {
        for (int run = 0; run < SETTINGS.size(); run++) {
          Location bucket = Location.of("s3://bucket/run-" + run);
          save = Math.min(save, Timing.seconds(() -> gpu.checkpoint(bucket)));
          tensors.drop();
          restore = Math.min(restore, Timing.seconds(() -> gpu.restore(bucket)));
          tensors.verify();
        }
        System.out.println("ok " + save + " " + restore + " " + memory.peakExtraMib());
      }
    }
  }
}
