package io.ctxpool.djl;

import static io.ctxpool.djl.TrainingRun.INPUT;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.listener.EpochTrainingListener;
import ai.djl.training.listener.EvaluatorTrainingListener;
import ai.djl.training.listener.SaveModelTrainingListener;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.listener.TrainingListenerAdapter;
import ai.djl.training.optimizer.Optimizer;
import io.ctxpool.AcquireOptions;
import io.ctxpool.CheckpointException;
import io.ctxpool.ContextPool;
import io.ctxpool.DeviceBuffer;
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
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledForJreRange;
import org.junit.jupiter.api.condition.JRE;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

class ScopedTrainerTest extends DjlFixture {
  private static final Class<IllegalArgumentException> REFUSED = IllegalArgumentException.class;
  private static final Class<IllegalStateException> MISUSED = IllegalStateException.class;
  private static final String WEIGHT = "parameters/01Linear_weight";

  private final List<AutoCloseable> opened = new ArrayList<>();

  @TempDir Path dir;

  @AfterEach
  void closeInReverse() throws Exception {
    while (!opened.isEmpty()) {
      opened.remove(opened.size() - 1).close();
    }
  }

  @ParameterizedTest
  @EnumSource
  void itTrainsAsPlainDjlDoesAndInTheScopesBuffers(Method method) throws Exception {
    Dataset data = TrainingRun.data(manager, false);
    Engine.getInstance().setRandomSeed(1);
    Trainer plain = keep(steadyModel().newTrainer(config(method)));
    plain.initialize(INPUT);
    EasyTrain.fit(plain, 3, data, null);

    Engine.getInstance().setRandomSeed(1);
    Scope scope = gpu.scope("run");
    ScopedTrainer scoped = open(scope, steadyModel(), config(method));
    scoped.initialize(INPUT);
    scoped.fit(3, data, null);

    assertSameParameters(plain.getModel(), scope);
    int moments = method == Method.MOMENTUM ? 1 : 2;
    assertEquals(7 + 5 * moments, scope.buffers().size());
    for (DeviceBuffer moment : scope.scope("optimizer").buffers().values()) {
      assertNotEquals(0, download(moment)[0], moment.name());
    }
  }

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
  void everyBatchAndEpochHasRandomNumbersOfItsOwn() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    List<Object> seen = new ArrayList<>();
    while (run.trainer.epochs() < 2) {
      run.trainer.nextBatch(
          run.data,
          batch -> {
            seen.add(batch.getIndices());
            for (int pass = 0; pass < 2; pass++) {
              try (GradientCollector collector = run.trainer.newGradientCollector()) {
                seen.add(manager.randomUniform(0, 1, new Shape(1)).getFloat());
              }
            }
          });
    }
    assertEquals(30, seen.stream().distinct().count());
    assertNotEquals(run("a", Method.ADAM, 1).finish(1), run("b", Method.ADAM, 2).finish(1));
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

  private static Thread startAndLetTimeOut(FutureTask<?> task, ContextPool pool) {
    long wanted = pool.stats().timeouts() + 3;
    Thread thread = new Thread(task);
    thread.start();
    while (!task.isDone() && pool.stats().timeouts() < wanted) {
      LockSupport.parkNanos(1_000_000);
    }
    return thread;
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
  @EnabledForJreRange(min = JRE.JAVA_21)
  void aVirtualThreadTrainsAsAPlatformThreadDoes() throws Exception {
    ExecutorService threads =
        (ExecutorService) Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
    TrainingListener yielding =
        new TrainingListenerAdapter() {
          @Override
          public void onTrainingBatch(Trainer trainer, BatchData batch) {
            LockSupport.parkNanos(100_000);
          }
        };
    Future<Map<String, String>> virtual =
        threads.submit(
            () ->
                keep(new TrainingRun(gpu.scope("virtual"), pool, device, Method.ADAM, 1, yielding))
                    .finish(2));
    Map<String, String> got = virtual.get();
    threads.shutdown();
    assertEquals(run("platform", Method.ADAM, 1).finish(2), got);
  }

  @Test
  void listenersEvaluatorsAndInitializersWorkAsEver() throws Exception {
    Engine.getInstance().setRandomSeed(1);
    ExecutorService prefetcher = Executors.newSingleThreadExecutor();
    keep((AutoCloseable) prefetcher::shutdown);
    DefaultTrainingConfig config =
        config(Method.ADAM)
            .optInitializer(Initializer.ONES, Parameter.Type.BIAS)
            .optExecutorService(prefetcher)
            .addEvaluator(new Accuracy())
            .addTrainingListeners(new EpochTrainingListener(), new EvaluatorTrainingListener());
    Scope scope = gpu.scope("run");
    ScopedTrainer trainer = open(scope, steadyModel(), config);
    trainer.initialize(INPUT);
    assertArrayEquals(new float[] {1, 1, 1, 1}, download(scope.buffer("parameters/05Linear_bias")));

    Dataset data = TrainingRun.data(manager, false);
    trainer.fit(12, data, data);
    assertEquals(12, trainer.getTrainingResult().getEpoch());
    float accuracy = trainer.getTrainingResult().getValidateEvaluation("Accuracy");
    assertTrue(accuracy > 0.6, "accuracy " + accuracy);
  }

  @Test
  void aStepMayCloseABatchWhileOthersArePrefetched() throws Exception {
    ExecutorService prefetcher = Executors.newSingleThreadExecutor();
    keep((AutoCloseable) prefetcher::shutdown);
    Dataset data = TrainingRun.data(manager, false);
    Engine.getInstance().setRandomSeed(1);
    ScopedTrainer alone = open(gpu.scope("alone"), steadyModel(), config(Method.ADAM));
    alone.initialize(INPUT);
    alone.fit(2, data, null);

    Engine.getInstance().setRandomSeed(1);
    Scope scope = gpu.scope("run");
    ScopedTrainer trainer =
        open(scope, steadyModel(), config(Method.ADAM).optExecutorService(prefetcher));
    trainer.initialize(INPUT);
    int arrays = trainer.getManager().getManagedArrays().size();
    while (trainer.epochs() < 2) {
      trainer.nextBatch(
          data,
          batch -> {
            EasyTrain.trainBatch(trainer, batch);
            trainer.step();
            batch.close();
          });
    }
    assertSameParameters(alone.getModel(), scope);
    assertEquals(arrays, trainer.getManager().getManagedArrays().size());
  }

  @Test
  void whatEvaluateReturnsIsFreeOfTheScopeAndOfAutograd() throws Exception {
    Model model = smallModel();
    Block linear = model.getBlock();
    model.setBlock(
        new SequentialBlock()
            .add(linear)
            .add(
                it ->
                    new NDList(it.head(), linear.getParameters().get("weight").getArray().get(0))));
    Scope scope = gpu.scope("run");
    ScopedTrainer trainer = open(scope, model, config(Method.ADAM));
    trainer.initialize(INPUT);
    NDList input = new NDList(manager.ones(INPUT));
    NDList output = CompletableFuture.supplyAsync(() -> trainer.evaluate(input)).join();
    assertFalse(output.head().hasGradient());

    float[] row = Arrays.copyOf(download(scope.buffer(WEIGHT)), 8);
    try (Lease ctx = pool.acquire(scope)) {
      ctx.zero(scope.buffer(WEIGHT));
      ctx.synchronize();
    }
    assertArrayEquals(row, output.get(1).toFloatArray());
  }

  @Test
  void aListenerCanReadTheProgressAsTrainingBegins() {
    List<Long> seen = new ArrayList<>();
    TrainingListener reader =
        new TrainingListenerAdapter() {
          @Override
          public void onTrainingBegin(Trainer trainer) {
            seen.add(((ScopedTrainer) trainer).batches());
            if (seen.size() == 1) {
              throw new IllegalStateException("on purpose");
            }
          }
        };
    Scope scope = gpu.scope("run");
    DefaultTrainingConfig config = config(Method.ADAM).addTrainingListeners(reader);
    assertFails(MISUSED, "on purpose", () -> open(scope, smallModel(), config));
    open(scope, smallModel(), config);
    assertEquals(List.of(0L, 0L), seen);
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
        "ScopedTrainer",
        () -> CheckpointListener.builder(gpu.scope("older"), pool, dir).open());
  }

  @Test
  void aStepThatFailedHalfwayIsNeverSaved() throws Exception {
    Map<String, String> expected = run("whole", Method.ADAM, 1).finish(2);
    TrainingRun run = run("run", Method.ADAM, 1);
    run.trainTo(2);
    run.scope.checkpoint(dir);
    assertFails(IOException.class, "no training", () -> run.trainer.run(() -> fail("no training")));
    run.scope.checkpoint(dir);

    for (boolean restoring : new boolean[] {true, false}) {
      assertFails(
          MISUSED,
          "on purpose",
          () ->
              run.trainer.nextBatch(
                  run.data,
                  batch -> {
                    EasyTrain.trainBatch(run.trainer, batch);
                    throw new IllegalStateException("on purpose");
                  }));
      assertFails(CheckpointException.class, "halfway", () -> run.scope.checkpoint(dir));
      if (restoring) {
        run.scope.restore(dir);
        assertEquals(expected, run.finish(2));
      } else {
        run.finish(3);
        assertFails(CheckpointException.class, "halfway", () -> run.scope.checkpoint(dir));
        run.scope.markWhole();
        run.scope.checkpoint(dir);
      }
    }
  }

  @Test
  void aParameterThatIsSetOrUnfrozenStaysInTheScope() throws Exception {
    Scope scope = gpu.scope("run");
    Model model = steadyModel();
    Parameter bias = model.getBlock().getParameters().get("05Linear_bias");
    bias.freeze(true);
    ScopedTrainer trainer = open(scope, model, config(Method.ADAM));
    trainer.initialize(INPUT);
    Dataset data = TrainingRun.data(manager, false);
    float[] values = {1, 2, 3, 4};
    trainer.run(() -> bias.getArray().set(values));
    assertArrayEquals(values, download(scope.buffer("parameters/05Linear_bias")));
    trainer.fit(1, data, null);
    scope.checkpoint(dir);
    assertFalse(scope.buffers().containsKey("optimizer/mean/05Linear_bias"));

    float[][] ends = new float[2][];
    bias.freeze(false);
    for (int time = 0; time < 2; time++) {
      scope.restore(dir);
      trainer.fit(2, data, null);
      ends[time] = download(scope.buffer("parameters/05Linear_bias"));
    }
    assertFalse(Arrays.equals(values, ends[0]));
    assertArrayEquals(ends[0], ends[1]);
  }

  @Test
  void aCheckpointOfAnotherModelOrOptimizerIsRefused() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    run.scope.checkpoint(dir);

    Scope restored = gpu.scope("restored");
    restored.restore(dir);
    ScopedTrainer late = open(restored, smallModel(), config(Method.ADAM));
    assertFails(REFUSED, "another model", () -> late.initialize(INPUT));

    Scope live = gpu.scope("live");
    ScopedTrainer early = open(live, smallModel(), config(Method.ADAM));
    early.initialize(INPUT);
    assertFails(CheckpointException.class, "another model", () -> live.restore(dir));
    assertFails(REFUSED, "another model", () -> early.fit(1, run.data, null));

    Scope other = run("other", Method.MOMENTUM, 1).scope;
    assertFails(CheckpointException.class, "another optimizer", () -> other.restore(dir));
  }

  @Test
  void aDamagedRecordIsRefused() {
    byte[] whole = new TrainingRecord(Progress.START, 1, List.of("a"), Map.of("w", 1)).encode();
    for (int length = 0; length < whole.length; length++) {
      byte[] part = Arrays.copyOf(whole, length);
      if (length != Progress.BYTES) {
        assertFails(REFUSED, "the saved progress", () -> TrainingRecord.decode(part, 0));
      }
    }
    whole[Progress.BYTES + 3] = 2;
    assertFails(REFUSED, "version 2", () -> TrainingRecord.decode(whole, 0));
  }

  @Test
  void misuseIsRefusedWithItsRemedy() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    ScopedTrainer trainer = run.trainer;
    assertFails(MISUSED, "trainer.fit", () -> EasyTrain.fit(trainer, 1, run.data, null));
    assertFails(MISUSED, "already", () -> trainer.initialize(INPUT));
    assertFails(REFUSED, "at least 0", () -> trainer.fit(-1, run.data, null));
    assertFails(MISUSED, "inside another", () -> trainer.run(() -> run.finish(1)));
    assertFails(MISUSED, "interop", () -> trainer.run(() -> run.scope.checkpoint(dir)));
    assertFails(REFUSED, "djl-progress", () -> open(run.scope, smallModel(), config(Method.ADAM)));

    Scope scope = gpu.scope("other");
    DefaultTrainingConfig two =
        config(Method.ADAM).optDevices(new Device[] {device, Device.gpu(7)});
    DefaultTrainingConfig rms = TrainingRun.config(device, Optimizer.rmsprop().build());
    assertFails(REFUSED, "optDevices", () -> open(scope, smallModel(), two));
    assertFails(REFUSED, "RmsProp", () -> open(scope, smallModel(), rms));

    DefaultTrainingConfig used = config(Method.ADAM);
    ScopedTrainer first = open(scope, smallModel(), used);
    assertFails(MISUSED, "initialize", () -> first.fit(1, run.data, null));
    first.initialize(INPUT);
    first.fit(1, run.data, null);
    assertFails(REFUSED, "used already", () -> open(gpu.scope("third"), smallModel(), used));
    first.getModel().getBlock().clear();
    assertFails(MISUSED, "closed or loaded", () -> first.fit(2, run.data, null));

    Device elsewhere = device.isGpu() ? Device.cpu() : Device.gpu();
    ScopedTrainer astray =
        open(
            gpu.scope("astray"),
            keep(TrainingRun.model(elsewhere, false)),
            TrainingRun.config(elsewhere, Method.ADAM.optimizer(0)));
    assertFails(REFUSED, "make the model there", () -> astray.initialize(INPUT));

    trainer.close();
    assertFails(MISUSED, "closed", () -> run.finish(1));
  }

  @Test
  void theModelOutlastsItsScopeAndClosingItGivesEverythingBack() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    run.finish(1);
    float[] weight = download(run.scope.buffer(WEIGHT));
    run.scope.close();
    assertFails(MISUSED, "closed", () -> run.finish(2));
    assertArrayEquals(
        weight, run.model.getBlock().getParameters().valueAt(0).getArray().toFloatArray());
    run.close();
    assertEquals(0, gpu.device(0).usedBytes());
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

  /** To a rounding error, since kernels may differ with the alignment of their memory. */
  private void assertSameParameters(Model expected, Scope scope) {
    for (var named : expected.getBlock().getParameters()) {
      assertArrayEquals(
          named.getValue().getArray().toFloatArray(),
          download(scope.buffer("parameters/" + named.getKey())),
          1e-5f,
          named.getKey());
    }
  }

  private float[] download(DeviceBuffer buffer) {
    float[] values = new float[(int) buffer.elements()];
    try (Lease ctx = pool.acquire(0)) {
      ctx.download(buffer, values);
    }
    return values;
  }

  private TrainingRun run(String scope, Method method, int seed) {
    return keep(new TrainingRun(gpu.scope(scope), pool, device, method, seed));
  }

  private ScopedTrainer open(Scope scope, Model model, DefaultTrainingConfig config) {
    return keep(ScopedTrainer.open(scope, pool, model, config));
  }

  private DefaultTrainingConfig config(Method method) {
    return TrainingRun.config(device, method.optimizer(0));
  }

  /** With no dropout. */
  private Model steadyModel() {
    return keep(TrainingRun.model(device, false));
  }

  private Model smallModel() {
    Model model = keep(Model.newInstance("small", device));
    model.setBlock(Linear.builder().setUnits(4).build());
    return model;
  }

  private <T extends AutoCloseable> T keep(T resource) {
    opened.add(resource);
    return resource;
  }
}
