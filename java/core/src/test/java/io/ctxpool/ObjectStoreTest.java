package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;

import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class ObjectStoreTest extends RuntimeFixture {
  @TempDir Path dir;
  private Minio minio;

  @AfterEach
  void stopMinio() {
    if (minio != null) {
      minio.close();
    }
  }

  @Test
  void aJobThatLosesItsNodeCarriesOnFromTheBucket() throws Exception {
    minio = new Minio(dir);
    try (ChildJvm first = job().start()) {
      first.awaitLine("resumed at 0, now at 2");
      first.kill();
    }
    try (ChildJvm second = job().start()) {
      second.awaitLine("resumed at 1, now at 3");
      second.terminate();
      second.expectExit(143);
    }
    try (ChildJvm third = job().start()) {
      third.awaitLine("resumed at 3, now at 5, with generations [3, 4] and the model [step]");
    }
    try (ChildJvm wrong = job().env("AWS_SECRET_ACCESS_KEY", "wrong-value").start()) {
      String said = wrong.expectExit(1);
      assertMentions(said, "SignatureDoesNotMatch");
      assertFalse(said.contains("wrong-value"), said);
    }
  }

  @Test
  void aLocationIsAPathOrAUrlThatIsTaken() {
    gpu.allocate("w", 0, DType.U8, 1);
    Location typed = Location.of(" " + dir + "\r\n");
    assertEquals(Location.of(dir), typed);
    gpu.checkpoint(typed);
    assertEquals(1, gpu.restore(dir).generation());
    Map.of(
            "hdfs://name/run",
            "not a URL",
            "s3://id:key@b/run",
            "no credentials",
            "~/run",
            "write the path out")
        .forEach(
            (text, cause) ->
                assertFails(
                    IllegalArgumentException.class,
                    () -> gpu.checkpoint(Location.of(text)),
                    cause));
  }

  private ChildJvm.Builder job() {
    return minio.client(Job.class).args("s3://bucket/job");
  }

  /** Takes two steps, of which it saves the first, and waits for its end. */
  static final class Job {
    public static void main(String[] args) throws InterruptedException {
      Location run = Location.of(args[0]);
      GpuRuntime gpu = oneDevice().open();
      ContextPool pool = gpu.limitedPool(1, 1);
      gpu.restoreIfPresent(run);
      DeviceBuffer step = gpu.getOrAllocate("step", 0, DType.I32, 1);
      gpu.checkpointOnShutdown(run, Duration.ofSeconds(20));
      int[] resumed = new int[1];
      pool.acquire().step(ctx -> ctx.download(step, resumed));
      pool.acquire().step(ctx -> ctx.upload(step, new int[] {resumed[0] + 1}));
      gpu.checkpointAsync(run).join();
      pool.acquire().step(ctx -> ctx.upload(step, new int[] {resumed[0] + 2}));

      Checkpoints.verify(run);
      List<Long> numbers = Checkpoints.generations(run).stream().map(Generation::number).toList();
      Location model = Location.of(args[0] + ".safetensors");
      gpu.export(model);
      System.out.printf(
          "resumed at %d, now at %d, with generations %s and the model %s%n",
          resumed[0], resumed[0] + 2, numbers, gpu.load(model, 0).keySet());
      new CountDownLatch(1).await();
    }

    private Job() {}
  }
}
