package io.ctxpool.djl;

import ai.djl.ndarray.NDArray;
import io.ctxpool.AcquireOptions;
import io.ctxpool.Checkpointable;
import io.ctxpool.ContextPool;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.Scope;
import java.util.List;
import java.util.Map;

/**
 * A copy of a model's parameters in a scope, and how far training had got when it was made. Both
 * change inside one lease, so they agree in any checkpoint of the scope, whoever asks for it.
 */
final class SavedModel implements Checkpointable {
  private final Scope scope;
  private final Scope parameters;
  private final ContextPool pool;
  private volatile TrainingProgress progress = TrainingProgress.START;
  private volatile boolean torn;

  SavedModel(Scope scope, ContextPool pool) {
    this.scope = scope;
    this.parameters = scope.scope("parameters");
    this.pool = pool;
  }

  TrainingProgress progress() {
    return progress;
  }

  boolean isEmpty() {
    return progress.equals(TrainingProgress.START) && parameters.buffers().isEmpty();
  }

  void copyFrom(Map<String, NDArray> arrays, TrainingProgress reached) {
    try (Lease ctx = acquire()) {
      torn = true;
      int device = ctx.device().index();
      arrays.forEach(
          (name, array) -> {
            DeviceBuffer buffer =
                parameters.getOrAllocate(
                    name,
                    device,
                    DjlBuffers.dtype(array.getDataType()),
                    array.getShape().getShape());
            DjlBuffers.copy(ctx, array, buffer);
          });
      progress = reached;
      torn = false;
    }
  }

  /** Changes no array unless all of them match. */
  void copyTo(Map<String, NDArray> arrays) {
    Map<String, DeviceBuffer> buffers = parameters.buffers();
    if (!buffers.keySet().equals(arrays.keySet())) {
      throw new IllegalArgumentException(
          "the checkpoint is of another model: only it has parameters such as %s, and only the model %s"
              .formatted(firstOnlyIn(buffers, arrays), firstOnlyIn(arrays, buffers)));
    }
    arrays.forEach((name, array) -> DjlBuffers.checkAlike(array, parameters.buffer(name)));
    try (Lease ctx = acquire()) {
      arrays.forEach((name, array) -> DjlBuffers.copy(ctx, parameters.buffer(name), array));
    }
  }

  private static List<String> firstOnlyIn(Map<String, ?> these, Map<String, ?> others) {
    return these.keySet().stream().filter(it -> !others.containsKey(it)).sorted().limit(5).toList();
  }

  @Override
  public byte[] save() {
    if (torn) {
      throw new IllegalStateException("the model's parameters were copied only in part");
    }
    return progress.encode();
  }

  @Override
  public void restore(byte[] state) {
    if (state.length > TrainingProgress.BYTES) {
      throw new IllegalArgumentException("a ScopedTrainer saved this run, and only one resumes it");
    }
    progress = TrainingProgress.decode(state);
    torn = false;
  }

  /** On the device that holds the copy, or at first on the one that the pool picks. */
  private Lease acquire() {
    AcquireOptions.Builder options = AcquireOptions.builder().scope(scope);
    parameters.buffers().values().stream()
        .findFirst()
        .ifPresent(buffer -> options.device(buffer.device().index()));
    return pool.acquire(options.build());
  }
}
