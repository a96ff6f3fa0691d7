package io.ctxpool.djl;

import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.Trainer;
import ai.djl.training.listener.TrainingListenerAdapter;
import io.ctxpool.CheckpointOptions;
import io.ctxpool.ContextPool;
import io.ctxpool.Location;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import org.jspecify.annotations.Nullable;

/**
 * Checkpoints a model's parameters and the progress of its training, and resumes from them, on any
 * engine. On PyTorch, {@link ScopedTrainer} saves more and copies nothing.
 *
 * <p>After each epoch, and between batches if asked, it copies the parameters into a scope.
 * Training then goes on while they are written. A write that fails is thrown from the next save, or
 * from {@link Trainer#close}, which waits for the last one.
 *
 * <p>These are not saved, so they start afresh on a resume: the optimizer's state (momentum, Adam's
 * moments), the engine's random numbers, the place in a dataset and its shuffle, and what
 * evaluators and other listeners have counted.
 *
 * <p>It serves one trainer, on the thread that trains.
 */
public final class CheckpointListener extends TrainingListenerAdapter {
  private final Scope scope;
  private final Location directory;
  private final CheckpointOptions options;
  private final long everyBatches;
  private final SavedModel saved;

  private TrainingProgress progress;
  private @Nullable Trainer served;
  private @Nullable CompletableFuture<?> writing;

  private CheckpointListener(Builder builder, SavedModel saved) {
    this.scope = builder.scope;
    this.directory = builder.directory;
    this.options = builder.options;
    this.everyBatches = builder.everyBatches;
    this.saved = saved;
    this.progress = saved.progress();
  }

  /**
   * Describes a listener.
   *
   * @param scope takes a copy of the parameters, and is saved and restored whole. One serves one
   *     listener
   * @param pool lends the context that copies them
   */
  public static Builder builder(Scope scope, ContextPool pool, Path directory) {
    return builder(scope, pool, Location.of(Objects.requireNonNull(directory, "directory")));
  }

  /** As {@link #builder(Scope, ContextPool, Path)}, in a folder or an object store. */
  public static Builder builder(Scope scope, ContextPool pool, Location directory) {
    return new Builder(scope, pool, directory);
  }

  /**
   * Takes the place of {@link Trainer#initialize}, and puts any restored parameters in the model
   * before the trainer copies them to its devices.
   *
   * @return whether there were any
   * @throws IllegalArgumentException if they are of another model, which is then left as it was
   */
  public boolean initialize(Trainer trainer, Shape... shapes) {
    if (served != null) {
      throw new IllegalStateException("this listener has initialized a trainer already");
    }
    Model model = trainer.getModel();
    model.getBlock().initialize(model.getNDManager(), model.getDataType(), shapes);
    Map<String, NDArray> parameters = parameters(trainer);
    boolean resumed = !saved.isEmpty();
    if (resumed) {
      saved.copyTo(parameters);
    }
    trainer.initialize(shapes);
    served = trainer;
    return resumed;
  }

  /** The epochs completed, those before a resume included. */
  public int epochs() {
    return progress.epochs();
  }

  /** The batches trained on since the last epoch ended. After a resume, skip as many. */
  public long batchesInEpoch() {
    return progress.batchesInEpoch();
  }

  /** The batches trained on in all. An optimizer's {@code optBeginNumUpdate} takes this. */
  public long batches() {
    return progress.batches();
  }

  @Override
  public void onTrainingBatch(Trainer trainer, BatchData batchData) {
    checkServed(trainer);
    // DJL calls this before the batch's step, so the parameters are those of the batches before it.
    if (progress.batches() - saved.progress().batches() >= everyBatches) {
      save(trainer);
    }
    progress = progress.afterBatch();
  }

  @Override
  public void onEpoch(Trainer trainer) {
    checkServed(trainer);
    progress = progress.afterEpoch();
    save(trainer);
  }

  /** Saves nothing more, since a trainer is also closed when a step has failed halfway. */
  @Override
  public void onTrainingEnd(Trainer trainer) {
    awaitWrite();
  }

  private void save(Trainer trainer) {
    awaitWrite();
    saved.copyFrom(parameters(trainer), progress);
    writing = scope.checkpointAsync(directory, options);
  }

  private void awaitWrite() {
    CompletableFuture<?> last = writing;
    writing = null;
    try {
      if (last != null) {
        last.join();
      }
    } catch (CompletionException e) {
      throw e.getCause() instanceof RuntimeException cause ? cause : e;
    }
  }

  @SuppressWarnings("ReferenceEquality")
  private void checkServed(Trainer trainer) {
    if (trainer != served) {
      throw new IllegalStateException(
          "call the listener's initialize(trainer, shapes) in place of the trainer's own");
    }
  }

  private static Map<String, NDArray> parameters(Trainer trainer) {
    Map<String, NDArray> arrays = new LinkedHashMap<>();
    trainer
        .getModel()
        .getBlock()
        .getParameters()
        .toMap()
        .forEach((name, parameter) -> arrays.put(name, parameter.getArray()));
    arrays.forEach(
        (name, array) -> {
          List<?> devices = List.of(trainer.getDevices());
          if (!devices.contains(array.getDevice())) {
            throw new IllegalArgumentException(
                "%s is on %s, where training on %s never updates it; make the model on one of those"
                    .formatted(name, array.getDevice(), devices));
          }
        });
    return arrays;
  }

  /** Where and how often to save. */
  public static final class Builder {
    private final Scope scope;
    private final ContextPool pool;
    private final Location directory;
    private CheckpointOptions options = CheckpointOptions.builder().build();
    private long everyBatches = Long.MAX_VALUE;

    private Builder(Scope scope, ContextPool pool, Location directory) {
      this.scope = Objects.requireNonNull(scope, "scope");
      this.pool = Objects.requireNonNull(pool, "pool");
      this.directory = Objects.requireNonNull(directory, "directory");
    }

    /**
     * Also saves within an epoch, once this many batches have followed the last save. Each batch
     * must have a {@link Trainer#step} of its own.
     */
    public Builder everyBatches(long batches) {
      if (batches < 1) {
        throw new IllegalArgumentException("everyBatches must be at least 1, not " + batches);
      }
      this.everyBatches = batches;
      return this;
    }

    /** The options of every checkpoint. */
    public Builder options(CheckpointOptions options) {
      this.options = Objects.requireNonNull(options, "options");
      return this;
    }

    /**
     * Restores the scope from the directory, if anything was ever committed there, and makes a
     * listener that has the saved progress.
     *
     * @throws io.ctxpool.CheckpointException if the checkpoint is damaged
     */
    public CheckpointListener open() {
      SavedModel saved = new SavedModel(scope, pool);
      // First, so that a second listener on the scope is refused before it overwrites anything.
      scope.register(TrainingProgress.STATE_NAME, saved);
      try {
        scope.restoreIfPresent(directory);
      } catch (RuntimeException e) {
        scope.unregister(TrainingProgress.STATE_NAME);
        throw e;
      }
      return new CheckpointListener(this, saved);
    }
  }
}
