package io.ctxpool.djl;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.djl.TrainingRun.INPUT;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.SaveModelTrainingListener;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.listener.TrainingListenerAdapter;
import io.ctxpool.AcquireOptions;
import io.ctxpool.CheckpointException;
import io.ctxpool.ContextPool;
import io.ctxpool.Lease;
import io.ctxpool.PoolOptions;
import io.ctxpool.PoolTimeoutException;
import io.ctxpool.Residency;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import io.ctxpool.SuspendLevel;
import io.ctxpool.djl.TrainingRun.Method;
import io.ctxpool.djl.example.Rings;
import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** A run carries on unchanged after a restore, a suspension or an eviction. */
class ScopedTrainerResumeTest extends TrainerFixture {
  @ParameterizedTest
  @EnumSource
  void aLiveRollbackRepeatsTheRunBitForBit(Method method) throws Exception {
    TrainingRun run = run("run", method, 1);
    run.scope.checkpoint(dir.resolve("start"));
    run.trainTo(7);
    run.scope.checkpoint(dir.resolve("middle"));
    Map<String, String> middle = run.contents();
    Map<String, String> end = run.finish(4);
    middle.forEach((name, digest) -> assertNotEquals(digest, end.get(name), name));

    run.scope.restore(dir.resolve("middle"));
    assertEquals(List.of(1, 7L), List.of(run.trainer.epochs(), run.trainer.batches()));
    // With no step between, this must save the restored counts, not the optimizer's live ones.
    run.scope.checkpoint(dir.resolve("middle"));
    assertEquals(end, run.finish(4));
    for (String moment : List.of("start", "middle")) {
      run.scope.restore(dir.resolve(moment));
      assertEquals(end, run.finish(4), moment);
    }
  }

  @Test
  void fitCarriesOnThroughAnotherThreadsRestoresSuspensionsAndEvictions() throws Exception {
    Map<String, String> expected = run("whole", Method.ADAMW, 1).finish(6);
    Scope scope = gpu.scope("run", ScopeOptions.builder().evictable(true).build());
    Semaphore trained = new Semaphore(0);
    AtomicInteger batches = new AtomicInteger();
    TrainingListener counter =
        new TrainingListenerAdapter() {
          @Override
          public void onTrainingBatch(Trainer trainer, BatchData batch) {
            batches.incrementAndGet();
            trained.release();
          }
        };
    TrainingRun run = keep(new TrainingRun(scope, pool, device, Method.ADAMW, 1, counter));
    run.trainTo(3);
    scope.checkpoint(dir);
    CompletableFuture<Void> meddler =
        CompletableFuture.runAsync(
            () -> {
              for (Runnable meddling :
                  List.<Runnable>of(
                      () -> scope.restore(dir),
                      scope::evict,
                      this::pause,
                      () -> scope.restore(dir))) {
                trained.drainPermits();
                trained.acquireUninterruptibly(2);
                meddling.run();
              }
            });
    // It goes round again for as long as the meddler needs steps to meddle with.
    while (!meddler.isDone()) {
      run.trainer.fit(6, run.data, run.data);
      if (!meddler.isDone() && run.trainer.epochs() == 6) {
        scope.restore(dir);
      }
    }
    meddler.join();
    assertEquals(expected, run.finish(6));
    assertTrue(batches.get() > 30, batches + " batches");
    assertTrue(scope.residencyStats().evictions() > 0);
  }

  @Test
  void trainingOutwaitsASuspensionButNotAFullPool() throws Exception {
    Map<String, String> expected = run("whole", Method.ADAM, 1).finish(2);
    ContextPool hasty =
        gpu.pool(PoolOptions.builder().limited(1, 1).timeout(Duration.ofMillis(1)).build());
    TrainingRun run = keep(new TrainingRun(gpu.scope("run"), hasty, device, Method.ADAM, 1));
    run.trainTo(3);
    try (Lease other = hasty.acquire(AcquireOptions.builder().freshOwner().build())) {
      assertThrows(PoolTimeoutException.class, () -> run.finish(2));
    }

    NDList input = new NDList(manager.ones(INPUT));
    FutureTask<Map<String, String>> abandoned = new FutureTask<>(() -> run.finish(2));
    FutureTask<Map<String, String>> finished = new FutureTask<>(() -> run.finish(2));
    gpu.suspend(SuspendLevel.MEMORY);
    try {
      assertThrows(PoolTimeoutException.class, () -> run.trainer.evaluate(input));
      startAndLetTimeOut(abandoned, hasty).interrupt();
      String cause = assertThrows(ExecutionException.class, abandoned::get).getMessage();
      assertTrue(cause.contains("interrupted"), cause);
      startAndLetTimeOut(finished, hasty);
    } finally {
      gpu.resume();
    }
    assertEquals(expected, finished.get());
  }

  @Test
  void anEvictedModelWakesToEvaluateAndToBeSaved() throws Exception {
    Scope scope = gpu.scope("run", ScopeOptions.builder().evictable(true).build());
    TrainingListener saver = new SaveModelTrainingListener(dir.toString());
    TrainingRun run = keep(new TrainingRun(scope, pool, device, Method.ADAM, 1, saver));
    run.finish(1);
    NDList input = new NDList(manager.ones(INPUT));
    NDArray before = run.trainer.evaluate(input).head();
    scope.evict();
    assertEquals(Residency.HOST, scope.residency());
    assertEquals(before, run.trainer.evaluate(input).head());
    scope.evict();
    run.trainer.close();

    Model loaded = steadyModel();
    loaded.load(dir);
    assertSameParameters(loaded, scope);
    Scope other = gpu.scope("fine-tuned");
    ScopedTrainer next = open(other, loaded, config(Method.ADAM));
    next.initialize(INPUT);
    assertArrayEquals(download(scope.buffer(WEIGHT)), download(other.buffer(WEIGHT)));
    next.fit(1, run.data, null);
    assertFalse(Arrays.equals(download(scope.buffer(WEIGHT)), download(other.buffer(WEIGHT))));
  }

  @Test
  void stepsOnDataOfYourOwnResumeWhetherTheRestoreComesFirstOrLast() throws Exception {
    TrainingRun first = run("first", Method.ADAM, 1);
    stepOnNoise(first.trainer);
    first.scope.checkpoint(dir);
    stepOnNoise(first.trainer);

    Scope scope = gpu.scope("second");
    scope.restore(dir);
    ScopedTrainer second = open(scope, keep(TrainingRun.model(device, true)), config(Method.ADAM));
    assertEquals(1, second.batches());
    second.initialize(INPUT);
    stepOnNoise(second);
    assertArrayEquals(download(first.scope.buffer(WEIGHT)), download(scope.buffer(WEIGHT)));
  }

  @Test
  void codeThatOnlySamplesGetsNewNumbersWhichARestoreRepeats() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    run.scope.checkpoint(dir);
    List<Float> drawn = new ArrayList<>();
    for (int time = 0; time < 4; time++) {
      if (time == 2) {
        run.scope.restore(dir);
      }
      run.trainer.run(() -> drawn.add(manager.randomNormal(new Shape(1)).getFloat()));
    }
    assertNotEquals(drawn.get(0), drawn.get(1));
    assertEquals(drawn.subList(0, 2), drawn.subList(2, 4));
  }

  @Test
  void aListenersCheckpointResumesWithItsScheduleAndFreshMoments() throws Exception {
    Dataset data = TrainingRun.data(manager, false);
    Model old = steadyModel();
    CheckpointListener saver = CheckpointListener.builder(gpu.scope("old"), pool, dir).open();
    try (Trainer trainer = old.newTrainer(config(Method.ADAM).addTrainingListeners(saver))) {
      saver.initialize(trainer, INPUT);
      EasyTrain.fit(trainer, 2, data, null);
    }
    Trainer byHand = keep(old.newTrainer(TrainingRun.config(device, Method.ADAM.optimizer(10))));
    byHand.initialize(INPUT);
    EasyTrain.fit(byHand, 1, data, null);

    Scope scope = gpu.scope("new");
    ScopedTrainer trainer = open(scope, steadyModel(), config(Method.ADAM));
    trainer.initialize(INPUT);
    // The second time, the scope has moments that the checkpoint lacks.
    for (int time = 0; time < 2; time++) {
      scope.restore(dir);
      assertEquals(List.of(2, 10L), List.of(trainer.epochs(), trainer.batches()));
      trainer.fit(3, data, null);
      assertSameParameters(old, scope);
    }
    scope.checkpoint(dir);
    assertFails(
        RuntimeException.class,
        () -> CheckpointListener.builder(gpu.scope("older"), pool, dir).open(),
        "ScopedTrainer");
  }

  @Test
  void aStepThatFailedHalfwayIsNeverSaved() throws Exception {
    Map<String, String> expected = run("whole", Method.ADAM, 1).finish(2);
    TrainingRun run = run("run", Method.ADAM, 1);
    run.trainTo(2);
    run.scope.checkpoint(dir);
    assertFails(IOException.class, () -> run.trainer.run(() -> fail("no training")), "no training");
    run.scope.checkpoint(dir);

    for (boolean restoring : new boolean[] {true, false}) {
      assertFails(
          MISUSED,
          () ->
              run.trainer.nextBatch(
                  run.data,
                  batch -> {
                    EasyTrain.trainBatch(run.trainer, batch);
                    throw new IllegalStateException("on purpose");
                  }),
          "on purpose");
      assertFails(CheckpointException.class, () -> run.scope.checkpoint(dir), "halfway");
      if (restoring) {
        run.scope.restore(dir);
        assertEquals(expected, run.finish(2));
      } else {
        run.finish(3);
        assertFails(CheckpointException.class, () -> run.scope.checkpoint(dir), "halfway");
        run.scope.markWhole();
        run.scope.checkpoint(dir);
      }
    }
  }

  @Test
  void theExampleLearnsAndResumes() throws Exception {
    Rings.Outcome early = Rings.train(dir.resolve("resumed"), 1);
    Rings.Outcome resumed = Rings.train(dir.resolve("resumed"), 12);
    Rings.Outcome whole = Rings.train(dir.resolve("whole"), 12);
    assertEquals(List.of(8L, 0L), List.of(resumed.resumedAt(), whole.resumedAt()));
    assertEquals(whole.loss(), resumed.loss());
    assertTrue(resumed.accuracy() > 0.95 && early.loss() > whole.loss(), early + " to " + resumed);
  }

  private void pause() {
    gpu.suspend(SuspendLevel.MEMORY);
    gpu.resume();
  }

  private static void fail(String message) throws IOException {
    throw new IOException(message);
  }

  private static void stepOnNoise(ScopedTrainer trainer) {
    trainer.run(
        () -> {
          try (NDManager step = trainer.getManager().newSubManager()) {
            NDList noise = new NDList(step.randomNormal(INPUT));
            try (GradientCollector collector = trainer.newGradientCollector()) {
              collector.backward(trainer.forward(noise).head().square().mean());
            }
          }
          trainer.step();
        });
  }

  private static Thread startAndLetTimeOut(FutureTask<?> task, ContextPool pool) {
    long wanted = pool.stats().timeouts() + 3;
    Thread thread = new Thread(task);
    thread.start();
    while (!task.isDone() && pool.stats().timeouts() < wanted) {
      LockSupport.parkNanos(1_000_000);
    }
    return thread;
  }
}
