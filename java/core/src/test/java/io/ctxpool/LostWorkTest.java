package io.ctxpool;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.Failures.assertMentions;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Work that could be lost or spoiled with nobody told. */
class LostWorkTest extends RuntimeFixture {
  @TempDir Path dir;

  @Test
  void aStepThatThrowsIsNeverSavedAndHealthSaysWhy() {
    ContextPool pool = gpu.limitedPool(1, 1);
    Scope scope = gpu.scope("job");
    DeviceBuffer w = scope.allocate("w", 0, DType.I32, 1);
    pool.acquire(scope).step(ctx -> ctx.upload(w, new int[] {1}));
    scope.checkpoint(dir);
    PeriodicCheckpoints periodic = scope.checkpointEvery(dir, Duration.ofMillis(2));
    IOException own = new IOException();
    Lease.Step<IOException> halfway =
        ctx -> {
          ctx.upload(w, new int[] {2});
          throw own;
        };
    assertSame(own, assertThrows(IOException.class, () -> pool.acquire(scope).step(halfway)));
    Concurrently.until("it shows", () -> !gpu.health().checkpointProblems().isEmpty());
    assertMentions(gpu.health().toString(), "scope \"job\" failed halfway");
    assertTrue(scope.isTorn() && gpu.health().isHealthy());

    scope.restore(dir);
    Concurrently.until("it has passed", () -> gpu.health().checkpointProblems().isEmpty());
    periodic.close();
    Lease ctx = pool.acquire(scope);
    assertEquals(1, ints(ctx, w)[0]);
    ctx.abort();
    assertTrue(scope.isTorn() && ctx.isClosed());
    scope.markWhole();
    ctx.abort();
    assertFalse(scope.isTorn());
    scope.markTorn();
    assertTrue(scope.isTorn());
  }

  @ParameterizedTest
  @ValueSource(strings = {"return", "sigterm", "hook", "through"})
  void aJvmThatEndsFinishesTheCheckpointThatItIsWriting(String how) throws Exception {
    try (ChildJvm child = ChildJvm.of(Saver.class).args(dir, how).start()) {
      boolean killed = how.equals("sigterm") || how.equals("through");
      if (killed) {
        child.awaitLine("writing");
        child.terminate();
      }
      child.expectExit(killed ? 143 : 0);
    }
    assertEquals(1, Checkpoints.generations(dir).size());
  }

  @Test
  void oneThatCannotFinishInTimeIsReportedLost() throws Exception {
    String said =
        ChildJvm.of(Saver.class).args(dir, "stuck").property("ctxpool.cutTimeout", "100ms").run();
    assertMentions(said, dir + "\" is lost");
    assertEquals(List.of(), Checkpoints.generations(dir));
  }

  @Test
  void anErrorOnAWorkerReachesWhoeverWaits() {
    Error unspeakable =
        new Error() {
          @Override
          public String getMessage() {
            throw new OutOfMemoryError();
          }
        };
    Runnable fails =
        () -> {
          throw unspeakable;
        };
    assertSame(
        unspeakable, assertThrows(Error.class, () -> Operation.run(operation -> fails.run())));
    CompletableFuture<Object> future = new CompletableFuture<>();
    Daemons.complete(future, fails);
    assertSame(unspeakable, future.handle((value, failure) -> failure).join());
  }

  @Test
  void namesAndPathsAreCheckedAndEscaped() {
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.checkpoint(Path.of("s3://bucket/run")),
        "not a URL");
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.restoreIfPresent(Path.of("~/run")),
        "write the path out");
    assertFails(
        IllegalArgumentException.class,
        () -> gpu.allocate("w", 0, DType.U8, new long[1 << 20]),
        "32 dimensions");
    assertEquals("scope \"a\\u{a}b\\u{1b}\"", gpu.scope("a\nb" + (char) 27).toString());
  }

  static final class Saver {
    public static void main(String[] args) throws InterruptedException {
      GpuRuntime gpu = oneDevice().open();
      gpu.allocate("w", 0, DType.U8, 8 * MIB);
      long pause = Duration.ofMillis(args[1].equals("stuck") ? 600_000 : 400).toNanos();
      CheckpointOptions slow =
          CheckpointOptions.builder().progress(progress -> LockSupport.parkNanos(pause)).build();
      if (args[1].equals("through")) {
        // With no snapshot, the call itself does the writing.
        CheckpointOptions.Builder through =
            CheckpointOptions.builder().deviceSnapshotLimit(0).pinnedSnapshotLimit(0);
        through.progress(
            progress -> {
              System.out.println("writing");
              LockSupport.parkNanos(pause);
            });
        gpu.checkpointAsync(Path.of(args[0]), through.build()).join();
        new CountDownLatch(1).await();
      }
      Runnable save =
          () -> {
            var unused = gpu.checkpointAsync(Path.of(args[0]), slow);
            System.out.println("writing");
          };
      if (args[1].equals("hook")) {
        Runtime.getRuntime().addShutdownHook(new Thread(save));
      } else {
        save.run();
      }
      if (args[1].equals("sigterm")) {
        new CountDownLatch(1).await();
      }
    }

    private Saver() {}
  }
}
