package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.ndarray.NDArray;
import ai.djl.training.optimizer.Adam;
import ai.djl.training.optimizer.AdamW;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.optimizer.Sgd;
import java.lang.reflect.Field;
import java.lang.reflect.InaccessibleObjectException;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;

/**
 * The state of one of DJL's optimizers, which it keeps in private fields. Nothing else in this
 * module uses reflection, and every field is found when this is made. Keys are parameters' ids.
 */
final class OptimizerFields {
  private final Optimizer optimizer;
  private final Map<String, Integer> updateCounts;
  private final Field numUpdate;

  /** By the names that they have in checkpoints. */
  private final Map<String, Map<String, Map<Device, NDArray>>> moments = new TreeMap<>();

  OptimizerFields(Optimizer optimizer) {
    this.optimizer = optimizer;
    if (optimizer instanceof Adam || optimizer instanceof AdamW) {
      Class<?> owner = optimizer instanceof Adam ? Adam.class : AdamW.class;
      moments.put("mean", map(owner, "means"));
      moments.put("variance", map(owner, "variances"));
    } else if (optimizer instanceof Sgd) {
      if ((float) get(field(Sgd.class, "momentum", float.class)) != 0) {
        moments.put("momentum", map(Sgd.class, "momentumStates"));
      }
    } else {
      throw new IllegalArgumentException(
          "the state of %s cannot be kept in a scope; use Sgd, Adam or AdamW"
              .formatted(optimizer.getClass().getName()));
    }
    updateCounts = map(Optimizer.class, "updateCounts");
    numUpdate = field(Optimizer.class, "numUpdate", int.class);
    if (!updateCounts.isEmpty()) {
      throw new IllegalArgumentException("the optimizer has been used already; build a new one");
    }
  }

  /** The arrays that it keeps for each parameter, all of which start as zeros. */
  List<String> momentNames() {
    return List.copyOf(moments.keySet());
  }

  void setMoment(String name, String id, NDArray array) {
    Objects.requireNonNull(moments.get(name))
        .put(id, new ConcurrentHashMap<>(Map.of(array.getDevice(), array)));
  }

  /** Zero for a parameter that it has never updated. */
  int updates(String id) {
    return updateCounts.getOrDefault(id, 0);
  }

  /** Replaces every count. Schedules and Adam's correction follow the highest. */
  void setUpdates(Map<String, Integer> counts) {
    updateCounts.clear();
    updateCounts.putAll(counts);
    try {
      numUpdate.setInt(optimizer, counts.values().stream().reduce(0, Math::max));
    } catch (IllegalAccessException e) {
      throw unsupported(numUpdate.getName(), e);
    }
  }

  @SuppressWarnings("unchecked")
  private <V> Map<String, V> map(Class<?> owner, String name) {
    return (Map<String, V>) get(field(owner, name, Map.class));
  }

  private Object get(Field field) {
    try {
      return field.get(optimizer);
    } catch (IllegalAccessException e) {
      throw unsupported(field.getName(), e);
    }
  }

  private static Field field(Class<?> owner, String name, Class<?> type) {
    try {
      Field field = owner.getDeclaredField(name);
      if (field.getType() != type) {
        throw new NoSuchFieldException(field + " is no " + type.getName());
      }
      field.setAccessible(true);
      return field;
    } catch (NoSuchFieldException | InaccessibleObjectException e) {
      throw unsupported(name, e);
    }
  }

  private static IllegalStateException unsupported(String name, Exception cause) {
    return new IllegalStateException(
        "cannot reach the optimizer's field " + name + ", which DJL 0.36.0 has; use that version",
        cause);
  }
}
