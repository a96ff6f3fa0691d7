package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.GradientCollector;
import ai.djl.training.Trainer;
import ai.djl.training.TrainingConfig;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.listener.TrainingListener;
import ai.djl.translate.TranslateException;
import ai.djl.util.RandomUtils;
import io.ctxpool.ContextPool;
import io.ctxpool.Scope;
import io.ctxpool.djl.TrainingSteps.StepLease;
import java.io.IOException;
import java.util.Iterator;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;
import org.jspecify.annotations.Nullable;

/**
 * A PyTorch trainer whose parameters, running figures, optimizer state and progress live in a
 * scope. Each step runs in a lease, on that context's stream, so the scope can be checkpointed,
 * restored, evicted or suspended at any time, and a resumed run equals an unbroken one.
 *
 * <pre>{@code
 * try (ScopedTrainer trainer = ScopedTrainer.open(scope, pool, model, config)) {
 *   trainer.initialize(new Shape(64, 784));
 *   scope.restoreIfPresent(dir);
 *   scope.checkpointEvery(dir, Duration.ofMinutes(5));
 *   trainer.fit(20, data, null);
 * }
 * }</pre>
 *
 * <p>It seeds the engine before every shuffle and batch, from a seed that it draws from the engine
 * when it opens and keeps in its checkpoints.
 *
 * <p>One thread trains. Others may call {@link #evaluate} and {@link #run}, between its steps.
 *
 * <p>Training waits out a suspension or a restore of any length, unless its thread is interrupted.
 * The pool's timeout ends its wait only if every context is taken.
 */
public final class ScopedTrainer extends Trainer {
  private final TrainingState state;
  private final TrainingSteps steps;
  private final List<TrainingListener> listeners;

  /** Code for {@link #run}, which may throw what it likes. */
  public interface Work<E extends Exception> {
    /** Does the work. */
    void run() throws E;
  }

  private ScopedTrainer(
      Scope scope, ContextPool pool, Model model, TrainingConfig config, TrainingState state) {
    super(model, config);
    this.state = state;
    this.steps = new TrainingSteps(this, scope, pool, state);
    this.listeners = config.getTrainingListeners();
  }

  /**
   * Takes the place of {@link Model#newTrainer}.
   *
   * @param scope keeps the run until it closes, after the trainer too. One serves one trainer
   * @param pool lends a context for each step
   * @throws IllegalArgumentException unless the model is PyTorch's, the configuration names the
   *     model's device alone, and its optimizer is a new {@code Sgd}, {@code Adam} or {@code AdamW}
   */
  public static ScopedTrainer open(
      Scope scope, ContextPool pool, Model model, TrainingConfig config) {
    Objects.requireNonNull(scope, "scope");
    Objects.requireNonNull(pool, "pool");
    if (!TorchInterop.isPyTorch(model.getNDManager())) {
      throw new IllegalArgumentException(
          "only PyTorch can train in a scope, not %s; CheckpointListener serves any engine"
              .formatted(model.getNDManager().getEngine().getEngineName()));
    }
    Device device = model.getNDManager().getDevice();
    if (!List.of(config.getDevices()).equals(List.of(device))) {
      throw new IllegalArgumentException(
          "the model is on %s, and training on %s; give optDevices the model's device alone"
              .formatted(device, List.of(config.getDevices())));
    }
    OptimizerFields optimizer = new OptimizerFields(config.getOptimizer());

    // Making a trainer is how a model takes its initializers, and how a loaded one is unfrozen.
    DefaultTrainingConfig setUp =
        new DefaultTrainingConfig(config.getLossFunction()).optDevices(config.getDevices());
    config.getInitializers().forEach(it -> setUp.optInitializer(it.getKey(), it.getValue()));
    model.newTrainer(setUp).close();

    TrainingState state = new TrainingState(scope, optimizer, RandomUtils.RANDOM.nextLong());
    scope.register(TrainingProgress.STATE_NAME, state);
    // The listeners join afterwards, since Trainer's constructor would show them a half-made one.
    setUp.optOptimizer(config.getOptimizer()).optExecutorService(config.getExecutorService());
    config.getEvaluators().forEach(setUp::addEvaluator);
    ScopedTrainer trainer = new ScopedTrainer(scope, pool, model, setUp, state);
    try {
      trainer.listeners.addAll(config.getTrainingListeners());
      trainer.notifyListeners(listener -> listener.onTrainingBegin(trainer));
    } catch (RuntimeException e) {
      trainer.getManager().close();
      scope.unregister(TrainingProgress.STATE_NAME);
      throw e;
    }
    return trainer;
  }

  /**
   * Initializes the model and moves its parameters into the scope. If the scope has been restored,
   * they take the restored values.
   *
   * @throws IllegalArgumentException if the scope holds another model, or the pool lends a context
   *     on another device than the model's
   */
  @Override
  public void initialize(Shape... shapes) {
    steps.initialize(() -> super.initialize(shapes));
  }

  /**
   * Takes the place of {@link EasyTrain#fit}, and trains until {@link #epochs} is {@code epochs}.
   * It starts at the batch where a restored run stopped, and follows a restore that comes
   * meanwhile.
   *
   * @param validation evaluated after each epoch, unless it is null
   */
  public void fit(int epochs, Dataset training, @Nullable Dataset validation)
      throws IOException, TranslateException {
    if (epochs < 0) {
      throw new IllegalArgumentException("epochs must be at least 0, not " + epochs);
    }
    Objects.requireNonNull(training, "training");
    Consumer<Batch> step =
        batch -> {
          EasyTrain.trainBatch(this, batch);
          step();
        };
    while (true) {
      TrainingProgress reached;
      try (StepLease lease = steps.acquire()) {
        reached = state.progress();
        if (reached.epochs() >= epochs) {
          return;
        } else if (lease.trainNextBatch(training, step)) {
          continue;
        }
      }
      if (validation != null) {
        validate(validation);
      }
      try (StepLease lease = steps.acquire()) {
        if (state.progress().equals(reached)) {
          lease.endEpoch();
        }
      }
    }
  }

  /**
   * One step of a loop of your own. It gives the run's next batch to {@code step}, as {@link #run}
   * runs code, and closes it. If the epoch has none left, it ends the epoch and tells the
   * listeners.
   *
   * <p>A checkpoint may still be copying the trained parameters until the step calls {@link #step}.
   * Code that changes them before that goes inside {@link #run}.
   *
   * @return whether there was a batch
   */
  public boolean nextBatch(Dataset dataset, Consumer<Batch> step)
      throws IOException, TranslateException {
    Objects.requireNonNull(dataset, "dataset");
    Objects.requireNonNull(step, "step");
    try (StepLease lease = steps.acquire()) {
      boolean trained = lease.trainNextBatch(dataset, step);
      if (!trained) {
        lease.endEpoch();
      }
      return trained;
    }
  }

  /**
   * Runs code that uses the parameters, such as {@link Model#save} or a step on data of your own,
   * in a lease and on its stream. No checkpoint falls in the middle of it. Code that trains counts
   * as one batch. It is an interop block, so it cannot ask for a checkpoint.
   */
  public <E extends Exception> void run(Work<E> work) throws E {
    Objects.requireNonNull(work, "work");
    if (steps.isInBlock()) {
      steps.declareWrites();
      work.run();
      return;
    }
    try (StepLease lease = steps.acquire()) {
      lease.seedOwnWork();
      lease.write(
          () -> {
            try {
              work.run();
            } catch (RuntimeException e) {
              throw e;
            } catch (Exception e) {
              throw new CheckedFailure(e);
            }
          });
    } catch (CheckedFailure e) {
      @SuppressWarnings("unchecked") // The work throws no other checked exception.
      E thrown = (E) Objects.requireNonNull(e.getCause());
      throw thrown;
    }
  }

  /** The epochs completed, those before a resume included. */
  public int epochs() {
    return state.progress().epochs();
  }

  /** The batches trained on, those before a resume included. */
  public long batches() {
    return state.progress().batches();
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public GradientCollector newGradientCollector() {
    steps.startPass();
    return super.newGradientCollector();
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public NDList forward(NDList input) {
    steps.startTraining();
    return super.forward(input);
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public NDList forward(NDList data, NDList labels) {
    steps.startTraining();
    return super.forward(data, labels);
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public void step() {
    steps.startTraining();
    state.checkReadyToStep();
    steps.declareWrites();
    super.step();
  }

  /** Outside a step, this takes a lease of its own, within the pool's timeout. */
  @Override
  public NDList evaluate(NDList input) {
    if (steps.isInBlock()) {
      return super.evaluate(input);
    }
    NDList output = new NDList();
    try (StepLease lease = steps.acquireWithinTimeout()) {
      lease.read(() -> output.addAll(super.evaluate(input)));
      // The caller uses these while the next step runs, so they must be neither views of a
      // parameter nor memory of the step's stream: see Note [Fork and join] in TorchInterop.
      output.replaceAll(array -> TorchInterop.isTensor(array) ? array.duplicate() : array);
      // Puts later uses of the parameters behind those copies.
      lease.read(() -> {});
    }
    return output;
  }

  /** The model's parameters stay in the scope, and so does the run, for any later checkpoint. */
  @Override
  public void close() {
    if (!getManager().isOpen()) {
      return;
    }
    Runnable end = () -> notifyListeners(listener -> listener.onTrainingEnd(this));
    try {
      if (!listeners.isEmpty() && steps.isInitialized() && !steps.isInBlock()) {
        // A listener may save the model as training ends.
        try (StepLease lease = steps.acquireWithinTimeout()) {
          lease.write(end);
        }
      } else {
        end.run();
      }
    } finally {
      steps.betweenSteps(getManager()::close);
    }
  }

  /** A lease for each batch, so that a long validation holds up no checkpoint. */
  private void validate(Dataset dataset) throws IOException, TranslateException {
    Iterator<Batch> batches;
    try (StepLease lease = steps.acquire()) {
      batches = iterateDataset(dataset).iterator();
    }
    while (true) {
      try (StepLease lease = steps.acquire()) {
        if (!batches.hasNext()) {
          return;
        }
        try (Batch batch = batches.next()) {
          lease.read(() -> EasyTrain.validateBatch(this, batch));
        }
      }
    }
  }

  /** Carries a checked exception out of an interop block. */
  private static final class CheckedFailure extends RuntimeException {
    private static final long serialVersionUID = 1;

    CheckedFailure(Exception cause) {
      super(cause);
    }
  }
}
