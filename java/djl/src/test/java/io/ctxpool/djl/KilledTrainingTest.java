package io.ctxpool.djl;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import io.ctxpool.Checkpoints;
import io.ctxpool.ChildJvm;
import io.ctxpool.ContextPool;
import io.ctxpool.Generation;
import io.ctxpool.GpuRuntime;
import io.ctxpool.djl.TrainingRun.Method;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

class KilledTrainingTest extends DjlFixture {
  private static final int SEED = 1;
  private static final int LIVES = 4;
  private static final int EPOCHS = 20;

  /** The life that SIGTERM ends. Its only checkpoint is the final one. */
  private static final int TERMINATED = 1;

  /** How many batches a victim trains beyond its mark, while the signal is on its way. */
  private static final int OVERRUN = 6;

  @TempDir Path dir;

  /** Trains with every optimizer in turn, each in a scope of its own, until it is stopped. */
  static final class Victim {
    public static void main(String[] args) throws Exception {
      Path root = Path.of(args[0]);
      int mark = Integer.parseInt(args[2]);
      boolean periodic = Boolean.parseBoolean(args[3]);
      GpuRuntime gpu = GpuRuntime.builder().devices(0).open();
      ContextPool pool = gpu.limitedPool(2, 2);
      Device device = TorchInterop.placeOf(gpu.device(0));
      List<TrainingRun> runs = new ArrayList<>();
      for (Method method : Method.values()) {
        int seed = Integer.parseInt(args[1]);
        runs.add(new TrainingRun(gpu.scope(method.name()), pool, device, method, seed));
      }
      // All of the victims load their libraries at once, and then wait for their turn.
      try (TrainingRun warmUp = new TrainingRun(gpu.scope("warm"), pool, device, Method.ADAM, 0)) {
        warmUp.trainTo(1);
      }
      new BufferedReader(new InputStreamReader(System.in, UTF_8)).readLine();

      for (TrainingRun run : runs) {
        Path directory = root.resolve(run.scope.name());
        run.scope.restoreIfPresent(directory);
        if (periodic) {
          run.scope.checkpointEvery(directory, Duration.ofMillis(2));
        }
        run.scope.checkpointOnShutdown(directory, Duration.ofSeconds(20));
      }
      System.out.println("resumed at " + batches(runs));
      for (int batch = 1; batch <= mark + OVERRUN; batch++) {
        for (TrainingRun run : runs) {
          run.trainTo(batch);
        }
        if (batch == mark) {
          if (periodic) {
            runs.forEach(run -> awaitCheckpoint(root.resolve(run.scope.name())));
          }
          System.out.println("at the mark");
        }
      }
      new CompletableFuture<>().join();
    }

    private static long batches(List<TrainingRun> runs) {
      return runs.stream().mapToLong(run -> run.trainer.batches()).min().orElseThrow();
    }

    /** The next generation may have been cut already, so this waits for the one after it. */
    private static void awaitCheckpoint(Path directory) {
      long wanted = newest(directory) + 2;
      while (newest(directory) < wanted) {
        LockSupport.parkNanos(1_000_000);
      }
    }

    private static long newest(Path directory) {
      return Checkpoints.generations(directory).stream()
          .mapToLong(Generation::number)
          .max()
          .orElse(0);
    }
  }

  @Test
  @Timeout(120)
  void aRunKilledAtSeededMomentsEqualsAnUnbrokenOneBitForBit() throws Exception {
    Random moments = new Random(12);
    int[] marks = new int[LIVES + 1];
    List<ChildJvm> victims = new ArrayList<>();
    try {
      for (int life = 0; life < LIVES; life++) {
        marks[life + 1] = marks[life] + OVERRUN + 1 + moments.nextInt(14);
        // Only the first has the unbroken run's seed. The others must get it from the checkpoint.
        victims.add(
            ChildJvm.of(Victim.class)
                .args(dir, SEED + life, marks[life + 1], life != TERMINATED)
                .deadline(Duration.ofSeconds(100))
                .start());
      }
      for (int life = 0; life < LIVES; life++) {
        ChildJvm victim = victims.get(life);
        victim.send("go");
        String resumed = victim.awaitLine("resumed at ");
        assertStoppedNear(marks[life], Long.parseLong(resumed.replaceAll(".* ", "")));
        victim.awaitLine("at the mark");
        LockSupport.parkNanos(moments.nextInt(20_000_000));
        if (life == TERMINATED) {
          victim.terminate();
          victim.expectExit(143);
        } else {
          victim.kill();
        }
      }
    } finally {
      victims.forEach(ChildJvm::close);
    }

    for (Method method : Method.values()) {
      try (TrainingRun whole = run("whole-" + method, method, SEED);
          TrainingRun resumed = run("resumed-" + method, method, -1)) {
        resumed.scope.restore(dir.resolve(method.name()));
        assertStoppedNear(marks[LIVES], resumed.trainer.batches());
        assertEquals(whole.finish(EPOCHS), resumed.finish(EPOCHS), method.name());
        assertEquals(EPOCHS * TrainingRun.BATCHES_IN_EPOCH, resumed.trainer.batches());
      }
    }
  }

  private static void assertStoppedNear(int mark, long batches) {
    assertTrue(batches >= mark && batches <= mark + OVERRUN, batches + " batches, mark " + mark);
  }

  private TrainingRun run(String scope, Method method, int seed) {
    return new TrainingRun(gpu.scope(scope), pool, device, method, seed);
  }
}
