package io.ctxpool.onnxruntime;

import ai.onnxruntime.NodeInfo;
import ai.onnxruntime.OnnxTensorLike;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import io.ctxpool.ContextPool;
import io.ctxpool.Device;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Scope;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/**
 * An ONNX Runtime session whose weights and activations are a scope's memory, and whose runs are a
 * pool's leases. Any number of threads may run it, and as many are inside as the pool has contexts.
 *
 * <pre>{@code
 * Scope scope = gpu.scope("bert", ScopeOptions.builder().evictable(true).build());
 * try (OnnxModel model = OnnxModel.open(scope, pool, Path.of("model.onnx"));
 *     OrtSession.Result out = model.run(inputs)) { ... }
 * }</pre>
 *
 * <p>It uses the CUDA provider on the CUDA back end, and the CPU provider on the host back end.
 */
public final class OnnxModel implements AutoCloseable {
  private record Signature(Map<String, NodeInfo> inputs, Map<String, NodeInfo> outputs) {}

  private final Scope scope;
  private final ContextPool pool;
  private final ScopedSession session;
  private final Signature signature;

  private OnnxModel(Scope scope, ContextPool pool, ModelSource source, OnnxOptions options)
      throws OrtException {
    this.scope = scope;
    this.pool = Objects.requireNonNull(pool, "pool");
    options.weights.forEach((name, buffer) -> checkInScope(scope, name, buffer));
    ScopedSession made = new ScopedSession(OrtInternals.get(), scope, deviceOf(scope, options));
    try {
      this.signature = made.load(pool, source, options, () -> describe(made.session(), options));
    } catch (OrtException | RuntimeException | Error e) {
      made.allocator.close();
      throw e;
    }
    this.session = made;
  }

  /**
   * Opens a model from its file, with any external data beside it. Idle scopes are evicted to make
   * room.
   *
   * @throws OrtException if ONNX Runtime refuses the model
   * @throws io.ctxpool.OutOfDeviceMemoryException if it does not fit
   * @throws IllegalStateException if the CUDA provider, or a library that it needs, is missing
   */
  public static OnnxModel open(Scope scope, ContextPool pool, Path model) throws OrtException {
    return open(scope, pool, model, OnnxOptions.DEFAULTS);
  }

  /** As {@link #open(Scope, ContextPool, Path)}, with options. */
  public static OnnxModel open(Scope scope, ContextPool pool, Path model, OnnxOptions options)
      throws OrtException {
    return new OnnxModel(scope, pool, ModelSource.of(model, options.weights), options);
  }

  /** As {@link #open(Scope, ContextPool, Path)}, from the file's bytes. */
  public static OnnxModel open(Scope scope, ContextPool pool, byte[] model) throws OrtException {
    return open(scope, pool, model, OnnxOptions.DEFAULTS);
  }

  /** As {@link #open(Scope, ContextPool, byte[])}, with options. */
  public static OnnxModel open(Scope scope, ContextPool pool, byte[] model, OnnxOptions options)
      throws OrtException {
    return new OnnxModel(scope, pool, ModelSource.of(model, options.weights), options);
  }

  /** What a run must be given, in the model's order. */
  public Map<String, NodeInfo> inputs() {
    return signature.inputs;
  }

  /** What a run can give, in the model's order. */
  public Map<String, NodeInfo> outputs() {
    return signature.outputs;
  }

  /** The device that it runs on, where the buffers given to it must be. */
  public Device device() {
    return session.allocator.device();
  }

  /**
   * Runs the model, waiting for a context and for memory up to the pool's timeout. If its scope has
   * been evicted, that wakes it.
   *
   * @param inputs each an {@link ai.onnxruntime.OnnxTensor}, or a {@link DeviceBuffer} that is read
   *     in place once the work that writes it has finished
   * @return all the outputs, in host memory that is the caller's to close
   * @throws OrtException if ONNX Runtime refuses the inputs
   * @throws io.ctxpool.OutOfDeviceMemoryException if its activations do not fit. It stays usable
   */
  public OrtSession.Result run(Map<String, ?> inputs) throws OrtException {
    return run(inputs, signature.outputs.keySet());
  }

  /** As {@link #run(Map)}, for some of the outputs. */
  public OrtSession.Result run(Map<String, ?> inputs, Set<String> outputs) throws OrtException {
    return run(inputs, outputs, Map.of());
  }

  /**
   * As {@link #run(Map)}, writing outputs in place. They are complete when this returns.
   *
   * @param outputs each a {@link DeviceBuffer} or an {@link ai.onnxruntime.OnnxTensor}, of the
   *     output's type and shape
   */
  public void run(Map<String, ?> inputs, Map<String, ?> outputs) throws OrtException {
    run(inputs, Set.of(), outputs).close();
  }

  /**
   * Refuses new runs, and gives everything back once those under way have ended. It does not wait
   * for them, but it does wait for a suspended runtime to resume. Closing the scope or the runtime
   * closes it too.
   */
  @Override
  public void close() {
    session.allocator.close();
  }

  @Override
  public String toString() {
    return "the ONNX model of " + scope;
  }

  private OrtSession.Result run(Map<String, ?> inputs, Set<String> returned, Map<String, ?> inPlace)
      throws OrtException {
    checkNames(inputs.keySet());
    Tensors weights = session.weights();
    try (Tensors read = session.tensors("input", inputs);
        Tensors written = session.tensors("output", inPlace)) {
      List.of(read, written).forEach(written::checkApartFrom);
      Map<String, OnnxTensorLike> fed = new LinkedHashMap<>(read.byName);
      fed.putAll(weights.byName);
      List<DeviceBuffer> reads = new ArrayList<>(read.buffers);
      reads.addAll(weights.buffers);
      return session.allocator.run(
          pool,
          read.elements,
          reads,
          written.buffers,
          () -> {
            written.checkApartFrom(weights);
            return session.run(fed, returned, written.byName);
          });
    }
  }

  /**
   * ONNX Runtime checks these too, but only after the wait for a lease and for the scope to wake.
   */
  private void checkNames(Set<String> given) throws OrtException {
    if (!signature.inputs.keySet().containsAll(given)) {
      throw new OrtException(
          "the model's inputs are %s, not %s".formatted(signature.inputs.keySet(), given));
    }
  }

  private static Signature describe(OrtSession session, OnnxOptions options) throws OrtException {
    Map<String, NodeInfo> inputs = new LinkedHashMap<>(session.getInputInfo());
    inputs.keySet().removeAll(options.weights.keySet());
    return new Signature(
        Collections.unmodifiableMap(inputs), Collections.unmodifiableMap(session.getOutputInfo()));
  }

  private static int deviceOf(Scope scope, OnnxOptions options) {
    if (options.device != null) {
      return options.device;
    }
    Map<String, DeviceBuffer> buffers =
        options.weights.isEmpty() ? scope.buffers() : options.weights;
    return buffers.values().stream().findFirst().map(buffer -> buffer.device().index()).orElse(0);
  }

  /**
   * A restore of another scope would not wait for this model's runs, and could change a weight
   * under one.
   */
  private static void checkInScope(Scope scope, String name, DeviceBuffer buffer) {
    String prefix = scope.name().isEmpty() ? "" : scope.name() + "/";
    if (buffer.name() == null || !buffer.name().startsWith(prefix)) {
      throw new IllegalArgumentException(
          "weight \"%s\" must be a named buffer of %s, not %s".formatted(name, scope, buffer));
    }
  }
}
