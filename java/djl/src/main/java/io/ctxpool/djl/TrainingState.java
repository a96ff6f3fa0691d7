package io.ctxpool.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.NDScope;
import ai.djl.nn.Parameter;
import ai.djl.nn.ParameterList;
import ai.djl.util.Pair;
import io.ctxpool.Checkpointable;
import io.ctxpool.Context;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Scope;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.TreeSet;
import org.jspecify.annotations.Nullable;

/**
 * All that a training run changes, kept in a scope: the parameters as {@code parameters/NAME}, the
 * optimizer's arrays as {@code optimizer/MOMENT/NAME}, and a {@link TrainingRecord}.
 *
 * <p>The trainer calls this only inside a lease, and the scope saves and restores it only between
 * leases, so the two never overlap. A restore may come on any thread and before there is a model.
 * It therefore only notes the record, and {@link #prepare} applies that in the next lease.
 */
final class TrainingState implements Checkpointable {
  private final Scope scope;
  private final OptimizerFields optimizer;

  private final Set<ScopedParameter> withMoments = new HashSet<>();
  private volatile List<ScopedParameter> parameters = List.of();
  private volatile List<DeviceBuffer> buffers = List.of();
  private volatile TrainingProgress progress = TrainingProgress.START;
  private volatile long seed;
  private volatile @Nullable TrainingRecord restored;
  private boolean staleGradients;

  TrainingState(Scope scope, OptimizerFields optimizer, long seed) {
    this.scope = scope;
    this.optimizer = optimizer;
    this.seed = seed;
  }

  TrainingProgress progress() {
    return progress;
  }

  void advanceTo(TrainingProgress reached) {
    progress = reached;
  }

  long seed() {
    return seed;
  }

  List<DeviceBuffer> buffers() {
    return buffers;
  }

  /**
   * What a forward pass may write, such as a batch norm's figures. TorchScript does not tell those
   * from frozen weights, but they are small.
   */
  List<DeviceBuffer> runningFigures() {
    return parameters.stream()
        .filter(it -> !it.isTrained() && it.buffer().sizeBytes() < 512 << 10)
        .map(ScopedParameter::buffer)
        .toList();
  }

  /** Moves the parameters into the scope. Any that are there already replace the model's values. */
  void adopt(Context ctx, ParameterList model) {
    Map<Parameter, String> names = new LinkedHashMap<>();
    for (Pair<String, Parameter> named : model) {
      names.putIfAbsent(named.getValue(), named.getKey());
    }
    Scope home = scope.scope("parameters");
    Map<String, DeviceBuffer> saved = home.buffers();
    if (!saved.isEmpty()) {
      // A listener saves a parameter that two blocks share under both of its names.
      if (!saved.keySet().containsAll(names.values())
          || !model.keys().containsAll(saved.keySet())) {
        throw anotherModel(saved.keySet(), model.keys());
      }
      names.forEach(
          (parameter, name) -> DjlBuffers.checkAlike(parameter.getArray(), home.buffer(name)));
    }
    List<ScopedParameter> adopted = new ArrayList<>();
    try {
      names.forEach(
          (parameter, name) -> {
            NDArray array = parameter.getArray();
            DeviceBuffer buffer =
                home.getOrAllocate(
                    name,
                    ctx.device().index(),
                    DjlBuffers.dtype(array.getDataType()),
                    array.getShape().getShape());
            adopted.add(new ScopedParameter(name, parameter, buffer));
          });
      adopted.forEach(parameter -> parameter.bind(ctx, /* keepArray= */ saved.isEmpty()));
    } catch (RuntimeException e) {
      // Left in the scope, they would be taken for a restored model.
      if (saved.isEmpty()) {
        home.close();
      }
      throw e;
    }
    parameters = List.copyOf(adopted);
    buffers = adopted.stream().map(ScopedParameter::buffer).toList();
  }

  /** Readies the model and the optimizer for work, and says whether a restore has come since. */
  boolean prepare(Context ctx, NDManager manager) {
    TrainingRecord record = restored;
    if (record != null) {
      checkFits(record);
    }
    for (ScopedParameter parameter : parameters) {
      parameter.bind(ctx, /* keepArray= */ record == null);
    }
    if (record != null) {
      apply(ctx, record);
      restored = null;
    }
    if (staleGradients) {
      parameters.forEach(ScopedParameter::dropGradient);
      staleGradients = false;
    }
    for (ScopedParameter parameter : parameters) {
      if (parameter.isTrained() && !withMoments.contains(parameter)) {
        addMoments(ctx, parameter, manager);
      }
    }
    return record != null;
  }

  /** Brings back any parameter that the work has moved out of its buffer. */
  void finish(Context ctx) {
    parameters.forEach(parameter -> parameter.bind(ctx, /* keepArray= */ true));
  }

  /**
   * Refuses a parameter whose moments are not in the scope, or the optimizer would make its own.
   */
  void checkReadyToStep() {
    for (ScopedParameter parameter : parameters) {
      if (parameter.isTrained() && !withMoments.contains(parameter)) {
        throw new IllegalStateException(
            parameter.name() + " was unfrozen inside this step; unfreeze it between steps");
      }
    }
  }

  /**
   * Has the next step start by zeroing the gradients, which a step that failed halfway has left.
   */
  void dropGradients() {
    staleGradients = true;
  }

  @Override
  public byte[] save() {
    TrainingRecord record = restored;
    if (record == null) {
      Map<String, Integer> updates = new HashMap<>();
      parameters.forEach(it -> updates.put(it.name(), optimizer.updates(it.id())));
      record = new TrainingRecord(progress, seed, optimizer.momentNames(), updates);
    }
    return record.encode();
  }

  @Override
  public void restore(byte[] state) {
    TrainingRecord record = TrainingRecord.decode(state, seed);
    // Kept even if the check fails. The buffers have changed already, so later steps must fail too.
    restored = record;
    progress = record.progress();
    seed = record.seed();
    checkFits(record);
  }

  private void checkFits(TrainingRecord record) {
    if (record.updates().isEmpty()) {
      return;
    }
    if (!record.moments().equals(optimizer.momentNames())) {
      throw new IllegalArgumentException(
          "the checkpoint is of another optimizer: it keeps %s for each parameter, and this one %s"
              .formatted(record.moments(), optimizer.momentNames()));
    }
    List<String> names = parameters.stream().map(ScopedParameter::name).toList();
    if (!names.isEmpty() && !record.updates().keySet().equals(new HashSet<>(names))) {
      throw anotherModel(record.updates().keySet(), names);
    }
  }

  private void apply(Context ctx, TrainingRecord record) {
    // A listener's checkpoint has no moments and no counts, but it made one update for each batch.
    int batches = (int) Math.min(record.progress().batches(), Integer.MAX_VALUE);
    Map<String, DeviceBuffer> present = scope.buffers();
    Map<String, Integer> counts = new HashMap<>();
    for (ScopedParameter parameter : parameters) {
      int saved = record.updates().getOrDefault(parameter.name(), 0);
      if (saved == 0) {
        // A restore leaves alone the buffers that its checkpoint lacks.
        optimizer.momentNames().stream()
            .map(moment -> present.get(nameOf(moment, parameter)))
            .filter(Objects::nonNull)
            .forEach(ctx::zero);
      }
      int count = record.updates().isEmpty() && parameter.isTrained() ? batches : saved;
      if (count > 0) {
        counts.put(parameter.id(), count);
      }
    }
    optimizer.setUpdates(counts);
    staleGradients = true;
  }

  private void addMoments(Context ctx, ScopedParameter parameter, NDManager manager) {
    DeviceBuffer like = parameter.buffer();
    List<DeviceBuffer> all = new ArrayList<>(buffers);
    for (String moment : optimizer.momentNames()) {
      DeviceBuffer buffer =
          scope.getOrAllocate(
              nameOf(moment, parameter), like.device().index(), like.dtype(), like.shape());
      NDArray view = TorchArrays.view(ctx, buffer, buffer.retainForInterop(), manager);
      NDScope.unregister(view);
      optimizer.setMoment(moment, parameter.id(), view);
      all.add(buffer);
    }
    withMoments.add(parameter);
    buffers = List.copyOf(all);
  }

  private static String nameOf(String moment, ScopedParameter parameter) {
    return "optimizer/" + moment + "/" + parameter.name();
  }

  private static IllegalArgumentException anotherModel(Set<String> saved, List<String> model) {
    return new IllegalArgumentException(
        "the checkpoint is of another model: it has the parameters %s, and the model %s"
            .formatted(new TreeSet<>(saved), new TreeSet<>(model)));
  }
}
