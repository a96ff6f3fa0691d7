package io.ctxpool.onnxruntime;

import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.OrtSession.SessionOptions;
import io.ctxpool.Backend;
import io.ctxpool.ContextPool;
import io.ctxpool.Device;
import io.ctxpool.Scope;
import io.ctxpool.ScopeAllocator;
import java.util.Map;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * A session whose memory is a scope's. Its parts are made and used only inside the allocator's
 * calls, and the allocator's teardown, which comes after the last of those, closes them.
 */
final class ScopedSession {
  final ScopeAllocator allocator;
  private final OrtInternals ort;
  private volatile long adapter;
  private volatile @Nullable Tensors weights;
  private volatile @Nullable OrtSession session;

  @SuppressWarnings("NullAway") // The teardown is not run before the scope or the allocator closes.
  ScopedSession(OrtInternals ort, Scope scope, int device) {
    this.ort = ort;
    this.allocator = scope.allocator(device, this::tearDown);
  }

  /** Makes the session, and returns what {@code describe} finds out about it. */
  <T> T load(
      ContextPool pool,
      ModelSource source,
      OnnxOptions options,
      ScopeAllocator.Call<T, OrtException> describe)
      throws OrtException {
    return allocator.load(
        pool,
        source.sizeBytes,
        () -> {
          // This is run again after a refusal.
          if (adapter == 0) {
            adapter = ort.adapter(allocator);
            weights = Tensors.of(ort, allocator.device(), "weight", options.weights);
          }
          try (SessionOptions own = sessionOptions(options)) {
            session = ort.withAllocator(adapter, () -> source.createSession(ort.environment, own));
          } catch (OrtException e) {
            throw CudaProvider.explained(e);
          }
          return describe.call();
        });
  }

  OrtSession session() {
    return Objects.requireNonNull(session);
  }

  Tensors weights() {
    return Objects.requireNonNull(weights);
  }

  Tensors tensors(String role, Map<String, ?> values) throws OrtException {
    return Tensors.of(ort, allocator.device(), role, values);
  }

  private SessionOptions sessionOptions(OnnxOptions chosen) throws OrtException {
    Device device = allocator.device();
    SessionOptions options =
        chosen.sessionOptions == null ? new SessionOptions() : ort.copy(chosen.sessionOptions);
    try {
      options.addConfigEntry("session.use_env_allocators", "1");
      if (device.backend() == Backend.CUDA) {
        if (chosen.sessionOptions == null) {
          // Or each model would keep a thread for each core, for the few operators left to the CPU.
          options.setIntraOpNumThreads(1);
        }
        CudaProvider.add(
            options, device.ordinal(), allocator.partitionStream(), chosen.cudaOptions);
      }
      return options;
    } catch (OrtException | RuntimeException e) {
      options.close();
      throw e;
    }
  }

  private void tearDown() {
    if (isExiting()) {
      return;
    }
    try (Tensors closedWeights = weights;
        OrtSession closedSession = session) {
      session = null;
    } catch (OrtException e) {
      throw new IllegalStateException("ONNX Runtime could not close a session", e);
    }
    if (adapter != 0) {
      ort.recycle(adapter);
    }
  }

  /** ONNX Runtime's own shutdown hook frees the environment, which a session needs to close. */
  private static boolean isExiting() {
    try {
      Runtime.getRuntime().removeShutdownHook(Thread.currentThread());
      return false;
    } catch (IllegalStateException exiting) {
      return true;
    }
  }
}
