package io.ctxpool;

import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;

/**
 * An S3 server on loopback, with the bucket {@code s3://bucket}. Only child JVMs name that, since
 * only they can be given its address.
 */
public final class Minio implements AutoCloseable {
  private static final String KEY = "test-key";
  private static final String SECRET = "test-secret-value";

  private final Process process;
  private final String endpoint;

  /** Skips the test if there is no MinIO. */
  public Minio(Path folder) throws IOException {
    String program = System.getenv("RUN_MINIO");
    assumeTrue(program != null, "RUN_MINIO does not name MinIO");
    String address;
    try (ServerSocket free = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
      address = "127.0.0.1:" + free.getLocalPort();
    }
    ProcessBuilder builder =
        new ProcessBuilder(program, "server", "--address", address, "--certs-dir", "certs", "data");
    builder.environment().putAll(Map.of("MINIO_ROOT_USER", KEY, "MINIO_ROOT_PASSWORD", SECRET));
    builder.environment().putAll(Map.of("MINIO_UPDATE", "off", "MINIO_BROWSER", "off"));
    builder.directory(folder.toFile()).redirectErrorStream(true);
    process = builder.redirectOutput(folder.resolve("log").toFile()).start();
    endpoint = "http://" + address;
    try {
      Concurrently.until("MinIO is up", this::isReady);
      Files.createDirectory(folder.resolve("data/bucket"));
    } catch (IOException | RuntimeException | Error e) {
      close();
      throw e;
    }
  }

  public Map<String, String> variables() {
    return Map.of(
        "AWS_ENDPOINT_URL", endpoint, "AWS_ACCESS_KEY_ID", KEY, "AWS_SECRET_ACCESS_KEY", SECRET);
  }

  public ChildJvm.Builder client(Class<?> main) {
    ChildJvm.Builder client = ChildJvm.of(main);
    variables().forEach(client::env);
    return client;
  }

  @Override
  public void close() {
    process.destroyForcibly().onExit().join();
  }

  private boolean isReady() {
    try {
      URI health = URI.create(endpoint + "/minio/health/cluster");
      return ((HttpURLConnection) health.toURL().openConnection()).getResponseCode() == 200;
    } catch (IOException notYet) {
      return false;
    }
  }
}
