package io.ctxpool.onnxruntime;

import ai.onnxruntime.OnnxTensorLike;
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
import java.util.OptionalLong;
import java.util.Set;
import java.util.concurrent.locks.Lock;
import java.util.concurrent.locks.ReentrantLock;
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

  /** Set if all runs share a stream, and so a cuDNN handle, which is for one thread at a time. */
  private volatile @Nullable Lock streamLock;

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

  /** Inside one of the allocator's runs. */
  OrtSession.Result run(
      Map<String, OnnxTensorLike> inputs, Set<String> returned, Map<String, OnnxTensorLike> inPlace)
      throws OrtException {
    Lock lock = streamLock;
    if (lock != null) {
      lock.lock();
    }
    try {
      return ort.run(session(), inputs, returned, inPlace);
    } catch (OrtException e) {
      throw CudaProvider.explained(e);
    } finally {
      if (lock != null) {
        lock.unlock();
      }
    }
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
      // With patterns, a shape's second run needs more than its first, which may not fit.
      options.setMemoryPatternOptimization(false);
      if (device.backend() == Backend.CUDA) {
        if (chosen.sessionOptions == null) {
          // Or each model would keep a thread for each core, for the few operators left to the CPU.
          options.setIntraOpNumThreads(1);
        }
        OptionalLong stream = allocator.partitionStream();
        streamLock = stream.isPresent() ? new ReentrantLock() : null;
        CudaProvider.add(options, device.ordinal(), stream, chosen.cudaOptions);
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
