package io.ctxpool.bench;

import io.ctxpool.DType;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Location;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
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
      bench.row("near", () -> suite.measure("near", port, bench.repeats(3)));
      bench.row(
          "far",
          () -> suite.measure("far, 20 ms more for each request", far.port(), bench.repeats(3)));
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

  /** Each transfer, ours too, is a new process's first. */
  private void measure(String name, int port, int rounds) throws Exception {
    double[][] up = new double[SETTINGS.size()][rounds];
    double[][] down = new double[SETTINGS.size()][rounds];
    double[][] ours = new double[2][rounds];
    double memory = 0;
    for (int round = 0; round < rounds; round++) {
      for (int i = 0; i < SETTINGS.size(); i++) {
        up[i][round] =
            copy(port, SETTINGS.get(i), folder + "/local/gen-*/shard-*", "s3://bucket/copy/");
        down[i][round] = copy(port, SETTINGS.get(i), "s3://bucket/copy/*", folder + "/fetched/");
        Folders.delete(folder.resolve("fetched"));
        client(port, List.of(s5cmd, "rm", "s3://bucket/*"));
      }
      for (int i = 0; i < ours.length; i++) {
        List<String> args = List.of(i == 0 ? "save" : "restore", "" + bytes);
        String said = client(port, Machine.java(List.of(), Client.class, args));
        String[] figures = said.substring(said.lastIndexOf("ok ") + 3).split(" ", -1);
        ours[i][round] = Double.parseDouble(figures[0]);
        memory = Math.max(memory, Double.parseDouble(figures[1]));
      }
      client(port, List.of(s5cmd, "rm", "s3://bucket/*"));
    }
    Row.of("save " + name, bestRate(ours[0]), "GB/s").beside("s5cmd", bestRate(up)).print();
    Row.of("restore " + name, bestRate(ours[1]), "GB/s").beside("s5cmd", bestRate(down)).print();
    HostMemory.row("  extra host memory", memory).print();
  }

  private Samples bestRate(double[]... secondsBySetting) {
    return Arrays.stream(secondsBySetting)
        .map(seconds -> Samples.of(seconds).per(bytes / 1e9))
        .max(Comparator.comparingDouble(Samples::median))
        .orElseThrow();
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

  /** Saves or restores once, and prints the seconds and the MiB of host memory that it took. */
  static final class Client {
    private Client() {}

    public static void main(String[] args) throws Exception {
      Location bucket = Location.of("s3://bucket/run");
      long bytes = Long.parseLong(args[1]);
      try (GpuRuntime gpu = GpuRuntime.open()) {
        if (args[0].equals("save")) {
          try (Tensors tensors = Tensors.create(gpu, Shape.EQUAL, bytes)) {
            time(() -> gpu.checkpoint(bucket));
          }
        } else {
          gpu.device(0).allocate(DType.F32, 1).close();
          time(() -> gpu.restore(bucket));
          new Tensors(gpu, Shape.EQUAL, bytes).verify();
        }
      }
    }

    private static void time(Timing.Work transfer) throws Exception {
      try (HostMemory memory = HostMemory.watch()) {
        System.out.println("ok " + Timing.seconds(transfer) + " " + memory.peakExtraMib());
      }
    }
  }
}
