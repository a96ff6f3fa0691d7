package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.pytorch.jni.JniUtils;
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
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Interop;
import io.ctxpool.Lease;
import io.ctxpool.PoolStats;
import io.ctxpool.PoolTimeoutException;
import io.ctxpool.Scope;
import java.io.IOException;
import java.util.Iterator;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.locks.LockSupport;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.Consumer;
import java.util.stream.Stream;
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
  /** Keeps a pool whose timeout is zero from being asked without pause. */
  private static final long RETRY_NANOS = 1_000_000;

  private final Scope scope;
  private final ContextPool pool;
  private final TrainingState state;
  private final List<TrainingListener> listeners;

  /** Taken inside a lease, never around one, so that no cut waits for a thread that it holds. */
  private final ReentrantLock lock = new ReentrantLock();

  // Guarded by lock.
  private final BatchCursor cursor = new BatchCursor();
  private volatile boolean initialized;
  private boolean inBlock;

  /** Set while a batch's block has not yet declared that it writes the trained parameters. */
  private @Nullable Runnable startWriting;

  private int passesInBlock;
  private boolean trainedInBlock;
  private long batchesAtOwnSeed = -1;

  /** Code for {@link #run}, which may throw what it likes. */
  public interface Work<E extends Exception> {
    /** Does the work. */
    void run() throws E;
  }

  private ScopedTrainer(
      Scope scope, ContextPool pool, Model model, TrainingConfig config, TrainingState state) {
    super(model, config);
    this.scope = scope;
    this.pool = pool;
    this.state = state;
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
    scope.register(Progress.STATE_NAME, state);
    // The listeners join afterwards, since Trainer's constructor would show them a half-made one.
    setUp.optOptimizer(config.getOptimizer()).optExecutorService(config.getExecutorService());
    config.getEvaluators().forEach(setUp::addEvaluator);
    ScopedTrainer trainer = new ScopedTrainer(scope, pool, model, setUp, state);
    try {
      trainer.listeners.addAll(config.getTrainingListeners());
      trainer.notifyListeners(listener -> listener.onTrainingBegin(trainer));
    } catch (RuntimeException e) {
      trainer.getManager().close();
      scope.unregister(Progress.STATE_NAME);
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
    try (Lease ctx = acquirePatiently()) {
      lock.lock();
      try {
        if (initialized) {
          throw new IllegalStateException("this trainer has been initialized already");
        }
        Device place = TorchInterop.placeOf(ctx.device());
        if (!place.equals(getDevices()[0])) {
          throw new IllegalArgumentException(
              "the model is on %s, but the pool's context for %s is on %s; make the model there"
                  .formatted(getDevices()[0], scope, place));
        }
        TorchInterop.checkEngine(ctx.device());
        super.initialize(shapes);
        state.adopt(ctx, getModel().getBlock().getParameters());
        initialized = true;
        if (place.isGpu()) {
          // PyTorch would keep the memory that the parameters have just left.
          JniUtils.emptyCudaCache();
        }
        state.prepare(ctx, getManager());
      } finally {
        lock.unlock();
      }
    }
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
      Progress reached;
      try (StepLease lease = new StepLease()) {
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
      try (StepLease lease = new StepLease()) {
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
    try (StepLease lease = new StepLease()) {
      boolean trained = lease.trainNextBatch(dataset, step);
      if (!trained) {
        lease.endEpoch();
      }
      return trained;
    }
  }

  /**
   * Runs code that uses the parameters, such as {@link Model#save} or a step on data of your own,
   * in a lease and on its stream. A checkpoint has all of it or none. Code that trains counts as
   * one batch. It is an interop block, so it cannot ask for a checkpoint.
   */
  public <E extends Exception> void run(Work<E> work) throws E {
    Objects.requireNonNull(work, "work");
    if (isInBlock()) {
      declareWrites();
      work.run();
      return;
    }
    try (StepLease lease = new StepLease()) {
      // Once between batches, so that code which only samples does not get the same every time.
      if (batchesAtOwnSeed != batches()) {
        batchesAtOwnSeed = batches();
        Seeds.forOwnWork(this, state.seed(), batchesAtOwnSeed);
      }
      lease.write(
          /* isBatch= */ false,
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
    startTraining();
    Seeds.forPass(this, state.seed(), batches(), passesInBlock++);
    return super.newGradientCollector();
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public NDList forward(NDList input) {
    startTraining();
    return super.forward(input);
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public NDList forward(NDList data, NDList labels) {
    startTraining();
    return super.forward(data, labels);
  }

  /** Only in a step: see {@link #fit}, {@link #nextBatch} and {@link #run}. */
  @Override
  public void step() {
    startTraining();
    state.checkReadyToStep();
    declareWrites();
    super.step();
  }

  /** Outside a step, this takes a lease of its own, within the pool's timeout. */
  @Override
  public NDList evaluate(NDList input) {
    if (isInBlock()) {
      return super.evaluate(input);
    }
    NDList output = new NDList();
    try (StepLease lease = new StepLease(/* patient= */ false)) {
      lease.read(() -> output.addAll(super.evaluate(input)));
      // The caller uses these while the next step runs, so they must be neither views of a
      // parameter nor memory of the step's stream: see Note [Fork and join] in TorchInterop.
      output.replaceAll(array -> isTensor(array) ? array.duplicate() : array);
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
      if (!listeners.isEmpty() && initialized && !isInBlock()) {
        // A listener may save the model as training ends.
        try (StepLease lease = new StepLease(/* patient= */ false)) {
          lease.write(/* isBatch= */ false, end);
        }
      } else {
        end.run();
      }
    } finally {
      lock.lock();
      try {
        getManager().close();
      } finally {
        lock.unlock();
      }
    }
  }

  /** A lease for each batch, so that a long validation holds up no checkpoint. */
  private void validate(Dataset dataset) throws IOException, TranslateException {
    Iterator<Batch> batches;
    try (StepLease lease = new StepLease()) {
      batches = iterateDataset(dataset).iterator();
    }
    while (true) {
      try (StepLease lease = new StepLease()) {
        if (!batches.hasNext()) {
          return;
        }
        try (Batch batch = batches.next()) {
          lease.read(() -> EasyTrain.validateBatch(this, batch));
        }
      }
    }
  }

  /** A timeout with a context to spare means that the scope is being held, as by a suspension. */
  private Lease acquirePatiently() {
    while (true) {
      try {
        return pool.acquire(scope);
      } catch (PoolTimeoutException e) {
        PoolStats stats = pool.stats();
        if (stats.idle() == 0 && stats.active() > 0) {
          throw e;
        }
        LockSupport.parkNanos(RETRY_NANOS);
      }
    }
  }

  private static boolean isTensor(NDArray array) {
    return TorchInterop.isPyTorch(array.getManager()) && array.getDataType() != DataType.STRING;
  }

  private boolean isInBlock() {
    return lock.isHeldByCurrentThread() && inBlock;
  }

  private void startTraining() {
    if (!isInBlock()) {
      throw new IllegalStateException(
          "a ScopedTrainer trains only inside its own fit, nextBatch or run;"
              + " call trainer.fit in place of EasyTrain.fit");
    }
    trainedInBlock = true;
  }

  private void declareWrites() {
    Runnable declare = startWriting;
    startWriting = null;
    if (declare != null) {
      declare.run();
    }
  }

  /** Carries a checked exception out of an interop block. */
  private static final class CheckedFailure extends RuntimeException {
    private static final long serialVersionUID = 1;

    CheckedFailure(Exception cause) {
      super(cause);
    }
  }

  /** A lease on the scope and the trainer's lock, with any restore before it applied. */
  private final class StepLease implements AutoCloseable {
    private final Lease ctx;

    StepLease() {
      this(/* patient= */ true);
    }

    StepLease(boolean patient) {
      if (lock.isHeldByCurrentThread()) {
        throw new IllegalStateException("a step cannot start inside another");
      }
      ctx = patient ? acquirePatiently() : pool.acquire(scope);
      lock.lock();
      try {
        if (!initialized || !getManager().isOpen()) {
          throw new IllegalStateException(
              initialized ? "the trainer is closed" : "call the trainer's initialize first");
        }
        if (state.prepare(ctx, getManager())) {
          cursor.forget();
          batchesAtOwnSeed = -1;
        }
      } catch (RuntimeException | Error e) {
        close();
        throw e;
      }
    }

    /**
     * The batch's memory is taken and freed outside the block, even if the step closes it, because
     * a prefetching thread makes batches on PyTorch's own stream: see Note [Fork and join] in
     * {@link TorchInterop}.
     */
    boolean trainNextBatch(Dataset dataset, Consumer<Batch> step)
        throws IOException, TranslateException {
      Batch batch = cursor.next(ScopedTrainer.this, dataset, state.progress(), state.seed());
      if (batch == null) {
        return false;
      }
      try (NDManager aliases = getManager().newSubManager()) {
        if (getExecutorService().isPresent()) {
          Stream.concat(batch.getData().stream(), batch.getLabels().stream())
              .filter(ScopedTrainer::isTensor)
              .forEach(array -> array.stopGradient().attach(aliases));
        }
        write(/* isBatch= */ true, () -> step.accept(batch));
      } finally {
        // Null if the step has closed it, and then closing it again would throw.
        if (batch.getManager() != null) {
          batch.close();
        }
      }
      return true;
    }

    void endEpoch() {
      state.advanceTo(state.progress().afterEpoch());
      write(
          /* isBatch= */ false,
          () -> notifyListeners(listener -> listener.onEpoch(ScopedTrainer.this)));
    }

    /**
     * DJL turns autograd off only on the thread that loaded it. A graph that outlived this block
     * would tie the parameters' gradients to this stream, which the pool may destroy.
     */
    void read(Runnable code) {
      block(state.buffers(), List.of(), lent -> LibTorch.withoutGradients(code));
    }

    void write(boolean isBatch, Runnable code) {
      passesInBlock = 0;
      trainedInBlock = false;
      boolean whole = false;
      try {
        if (isBatch) {
          block(state.buffers(), state.runningFigures(), lent -> readThenWrite(lent, code));
        } else {
          block(List.of(), state.buffers(), lent -> code.run());
        }
        state.finish(ctx);
        whole = true;
      } finally {
        if (trainedInBlock || (isBatch && whole)) {
          state.advanceTo(
              isBatch ? state.progress().afterBatch() : state.progress().afterOwnBatch());
        }
        if (trainedInBlock && !whole) {
          state.dropGradients();
          ctx.abort();
        }
      }
    }

    /** The forward and backward passes need not wait for a checkpoint's copy. */
    private void readThenWrite(Interop lent, Runnable code) {
      startWriting = () -> TorchInterop.startWriting(ctx, lent, state.buffers());
      try {
        code.run();
        // A step that never called the optimizer may have updated the parameters itself.
        declareWrites();
      } finally {
        startWriting = null;
      }
    }

    private void block(
        List<DeviceBuffer> reads, List<DeviceBuffer> writes, Consumer<Interop> code) {
      inBlock = true;
      try {
        TorchInterop.runLent(ctx, reads, writes, code);
      } finally {
        inBlock = false;
      }
    }

    @Override
    public void close() {
      lock.unlock();
      ctx.close();
    }
  }
}
