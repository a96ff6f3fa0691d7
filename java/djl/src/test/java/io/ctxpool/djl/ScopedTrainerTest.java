package io.ctxpool.djl;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.djl.TrainingRun.INPUT;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.nn.SequentialBlock;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.evaluator.Accuracy;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.listener.EpochTrainingListener;
import ai.djl.training.listener.EvaluatorTrainingListener;
import ai.djl.training.listener.TrainingListener;
import ai.djl.training.listener.TrainingListenerAdapter;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.Scope;
import io.ctxpool.djl.TrainingRun.Method;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledForJreRange;
import org.junit.jupiter.api.condition.JRE;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** It trains as DJL's own trainer does. */
class ScopedTrainerTest extends TrainerFixture {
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
    assertFails(MISUSED, () -> open(scope, smallModel(), config), "on purpose");
    open(scope, smallModel(), config);
    assertEquals(List.of(0L, 0L), seen);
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
  void theModelOutlastsItsScopeAndClosingItGivesEverythingBack() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    run.finish(1);
    float[] weight = download(run.scope.buffer(WEIGHT));
    run.scope.close();
    assertFails(MISUSED, () -> run.finish(2), "closed");
    assertArrayEquals(
        weight, run.model.getBlock().getParameters().valueAt(0).getArray().toFloatArray());
    run.close();
    assertEquals(0, gpu.device(0).usedBytes());
  }
}
