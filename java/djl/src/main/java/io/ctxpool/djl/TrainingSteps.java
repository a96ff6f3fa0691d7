package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.ndarray.NDManager;
import ai.djl.pytorch.jni.JniUtils;
import ai.djl.training.Trainer;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.translate.TranslateException;
import io.ctxpool.ContextPool;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Interop;
import io.ctxpool.Lease;
import io.ctxpool.PoolStats;
import io.ctxpool.PoolTimeoutException;
import io.ctxpool.Scope;
import java.io.IOException;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.Consumer;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.jspecify.annotations.Nullable;

/**
 * Gives each step of a {@link ScopedTrainer} its lease and its interop block. Steps run one at a
 * time, each after any restore has been applied, and one that fails halfway tears the scope.
 */
final class TrainingSteps {
  /** Keeps a pool whose timeout is zero from being asked without pause. */
  private static final long RETRY_NANOS = 1_000_000;

  private final Trainer trainer;
  private final Scope scope;
  private final ContextPool pool;
  private final TrainingState state;

  /**
   * Taken inside a lease, never around one. A thread that held it while a checkpoint delayed its
   * acquire would block a lease that the checkpoint is waiting for.
   */
  private final ReentrantLock lock = new ReentrantLock();

  // Guarded by lock.
  private final BatchCursor cursor = new BatchCursor();
  private volatile boolean initialized;
  private boolean inBlock;
  private int passesInBlock;
  private boolean trainedInBlock;
  private long batchesAtOwnSeed = -1;

  /** Set while a batch's block has not yet declared that it writes the trained parameters. */
  private @Nullable Runnable startWriting;

  TrainingSteps(Trainer trainer, Scope scope, ContextPool pool, TrainingState state) {
    this.trainer = trainer;
    this.scope = scope;
    this.pool = pool;
    this.state = state;
  }

  /** Makes the parameters by {@code initializeModel}, and moves them into the scope. */
  void initialize(Runnable initializeModel) {
    try (Lease ctx = acquirePatiently()) {
      lock.lock();
      try {
        if (initialized) {
          throw new IllegalStateException("this trainer has been initialized already");
        }
        Device place = TorchInterop.placeOf(ctx.device());
        if (!place.equals(trainer.getDevices()[0])) {
          throw new IllegalArgumentException(
              "the model is on %s, but the pool's context for %s is on %s; make the model there"
                  .formatted(trainer.getDevices()[0], scope, place));
        }
        TorchInterop.checkEngine(ctx.device());
        initializeModel.run();
        state.adopt(ctx, trainer.getModel().getBlock().getParameters());
        initialized = true;
        if (place.isGpu()) {
          // PyTorch would keep the memory that the parameters have just left.
          JniUtils.emptyCudaCache();
        }
        state.prepare(ctx, trainer.getManager());
      } finally {
        lock.unlock();
      }
    }
  }

  boolean isInitialized() {
    return initialized;
  }

  /** Waits out a suspension or a restore of any length. */
  StepLease acquire() {
    return new StepLease(this::acquirePatiently);
  }

  StepLease acquireWithinTimeout() {
    return new StepLease(() -> pool.acquire(scope));
  }

  /** Runs code that needs no lease, once no step is under way. */
  void betweenSteps(Runnable code) {
    lock.lock();
    try {
      code.run();
    } finally {
      lock.unlock();
    }
  }

  boolean isInBlock() {
    return lock.isHeldByCurrentThread() && inBlock;
  }

  void startTraining() {
    if (!isInBlock()) {
      throw new IllegalStateException(
          "a ScopedTrainer trains only inside its own fit, nextBatch or run;"
              + " call trainer.fit in place of EasyTrain.fit");
    }
    trainedInBlock = true;
  }

  void declareWrites() {
    Runnable declare = startWriting;
    startWriting = null;
    if (declare != null) {
      declare.run();
    }
  }

  /** Seeds the engine for the block's next forward and backward pass. */
  void startPass() {
    startTraining();
    Seeds.forPass(trainer, state.seed(), state.progress().batches(), passesInBlock++);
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

  /** A lease on the scope and the trainer's lock, with any restore before it applied. */
  final class StepLease implements AutoCloseable {
    private final Lease ctx;

    private StepLease(Supplier<Lease> acquire) {
      if (lock.isHeldByCurrentThread()) {
        throw new IllegalStateException("a step cannot start inside another");
      }
      ctx = acquire.get();
      lock.lock();
      try {
        if (!initialized || !trainer.getManager().isOpen()) {
          throw new IllegalStateException(
              initialized ? "the trainer is closed" : "call the trainer's initialize first");
        }
        if (state.prepare(ctx, trainer.getManager())) {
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
      Batch batch = cursor.next(trainer, dataset, state.progress(), state.seed());
      if (batch == null) {
        return false;
      }
      try (NDManager aliases = trainer.getManager().newSubManager()) {
        if (trainer.getExecutorService().isPresent()) {
          Stream.concat(batch.getData().stream(), batch.getLabels().stream())
              .filter(TorchInterop::isTensor)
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
      write(() -> trainer.notifyListeners(listener -> listener.onEpoch(trainer)));
    }

    /**
     * DJL turns autograd off only on the thread that loaded it. A graph that outlived this block
     * would tie the parameters' gradients to this stream, which the pool may destroy.
     */
    void read(Runnable code) {
      block(state.buffers(), List.of(), lent -> LibTorch.withoutGradients(code));
    }

    /**
     * Seeds only once between two batches, or code that only samples would get the same each time.
     */
    void seedOwnWork() {
      if (batchesAtOwnSeed != state.progress().batches()) {
        batchesAtOwnSeed = state.progress().batches();
        Seeds.forOwnWork(trainer, state.seed(), batchesAtOwnSeed);
      }
    }

    /**
     * Runs code that may change any of the run's buffers, and is not one of the dataset's batches.
     */
    void write(Runnable code) {
      write(/* isBatch= */ false, code);
    }

    private void write(boolean isBatch, Runnable code) {
      passesInBlock = 0;
      trainedInBlock = false;
      boolean completed = false;
      try {
        if (isBatch) {
          block(state.buffers(), state.runningFigures(), lent -> readThenWrite(lent, code));
        } else {
          block(List.of(), state.buffers(), lent -> code.run());
        }
        state.finish(ctx);
        completed = true;
      } finally {
        if (trainedInBlock || (isBatch && completed)) {
          state.advanceTo(
              isBatch ? state.progress().afterBatch() : state.progress().afterOwnBatch());
        }
        if (trainedInBlock && !completed) {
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
        TorchInterop.runWithInterop(ctx, reads, writes, code);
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
