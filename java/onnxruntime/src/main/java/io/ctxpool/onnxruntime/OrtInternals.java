package io.ctxpool.onnxruntime;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OnnxTensorLike;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.OrtSession.Result;
import ai.onnxruntime.OrtSession.RunOptions;
import ai.onnxruntime.OrtSession.SessionOptions;
import ai.onnxruntime.TensorInfo;
import io.ctxpool.Backend;
import io.ctxpool.Device;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.ScopeAllocator;
import java.lang.reflect.Constructor;
import java.lang.reflect.Field;
import java.lang.reflect.InaccessibleObjectException;
import java.util.Arrays;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.ReentrantLock;
import org.jspecify.annotations.Nullable;

/** All that this module needs of ONNX Runtime's private members, and of its C API. */
final class OrtInternals {
  private static final int[] OLDEST = {1, 21};
  private static final String TESTED = "1.21.0 to 1.29.0";

  private static @Nullable OrtInternals instance;

  final OrtEnvironment environment;
  private final long api;
  private final long environmentHandle;
  private final Field optionsHandle;
  private final Field runOptionsHandle;
  private final Constructor<OnnxTensor> tensorOfHandle;

  /** By the GPU's ordinal, or -1 for the CPU. */
  private final Map<Integer, Long> memoryInfos = new ConcurrentHashMap<>();

  /** The environment has one allocator for a device at a time. */
  private final ReentrantLock registering = new ReentrantLock();

  /** {@code handleField} is what this version calls an object's native address. */
  OrtInternals(OrtEnvironment environment, String version, String handleField) {
    this.environment = environment;
    int[] numbers =
        Arrays.stream(version.split("\\D+", -1)).limit(2).mapToInt(Integer::parseInt).toArray();
    if (Arrays.compare(numbers, OLDEST) < 0) {
      throw new IllegalStateException(unsupported(version, "it is too old"));
    }
    try {
      Class<?> library =
          Class.forName("ai.onnxruntime.OnnxRuntime", true, OrtEnvironment.class.getClassLoader());
      api = longField(library, "ortApiHandle").getLong(null);
      environmentHandle = longField(OrtEnvironment.class, handleField).getLong(environment);
      optionsHandle = longField(SessionOptions.class, handleField);
      runOptionsHandle = longField(RunOptions.class, handleField);
      tensorOfHandle =
          OnnxTensor.class.getDeclaredConstructor(long.class, long.class, TensorInfo.class);
      tensorOfHandle.setAccessible(true);
    } catch (ReflectiveOperationException | InaccessibleObjectException e) {
      throw new IllegalStateException(
          unsupported(version, "its private members differ (" + e + ")"), e);
    }
  }

  /** Checks the version on the class path, the first time that this succeeds. */
  static synchronized OrtInternals get() {
    if (instance == null) {
      OrtEnvironment environment = OrtEnvironment.getEnvironment();
      instance = new OrtInternals(environment, environment.getVersion(), "nativeHandle");
    }
    return instance;
  }

  /** An {@code OrtAllocator} over a scope's. Recycle it once its session has closed. */
  long adapter(ScopeAllocator allocator) {
    return NativeOrt.adapter(memoryInfo(allocator.device()), allocator.id());
  }

  void recycle(long adapter) {
    NativeOrt.recycle(adapter);
  }

  /**
   * Registers the adapter with the environment while {@code call} makes a session. The session goes
   * on using it afterwards.
   */
  <T> T withAllocator(long adapter, ScopeAllocator.Call<T, OrtException> call) throws OrtException {
    registering.lock();
    try {
      NativeOrt.register(api, environmentHandle, adapter);
      try {
        return call.call();
      } finally {
        NativeOrt.unregister(api, environmentHandle, adapter);
      }
    } finally {
      registering.unlock();
    }
  }

  /**
   * Runs a session, inside its allocator's run. An exception from inside an operator could leave
   * the session broken, so when memory is refused the operator finishes and the run stops after it.
   * The run fails even if that operator was the last.
   */
  Result run(
      OrtSession session,
      Map<String, OnnxTensorLike> inputs,
      Set<String> returned,
      Map<String, OnnxTensorLike> inPlace)
      throws OrtException {
    try (RunOptions options = new RunOptions()) {
      NativeOrt.beginRun(api, runOptionsHandle.getLong(options));
      Result result;
      boolean overdrawn;
      try {
        result = session.run(inputs, returned, inPlace, options);
      } finally {
        overdrawn = NativeOrt.endRun();
      }
      if (overdrawn) {
        result.close();
        throw new OrtException("the run was refused memory");
      }
      return result;
    } catch (IllegalAccessException e) {
      throw new LinkageError("cannot read run options", e);
    }
  }

  /**
   * A tensor over a buffer's memory. Only a session may use it, since its Java {@code TensorInfo}
   * is a placeholder.
   */
  OnnxTensor tensor(DeviceBuffer buffer, long address) throws OrtException {
    TensorInfo unused = TensorInfo.constructFromJavaArray(0f);
    int type = ElementTypes.of(buffer);
    long value =
        NativeOrt.tensor(
            api, memoryInfo(buffer.device()), address, buffer.sizeBytes(), buffer.shape(), type);
    try {
      return tensorOfHandle.newInstance(value, 0L, unused);
    } catch (ReflectiveOperationException e) {
      throw new LinkageError("cannot wrap an OrtValue", e);
    }
  }

  /** Options that can be added to, while the user's stay as they are. */
  SessionOptions copy(SessionOptions original) {
    var unused = original.getConfigEntries(); // It throws if they are closed.
    SessionOptions copy = new SessionOptions();
    try {
      optionsHandle.setLong(
          copy,
          NativeOrt.copyOptions(api, optionsHandle.getLong(original), optionsHandle.getLong(copy)));
      return copy;
    } catch (IllegalAccessException e) {
      throw new LinkageError("cannot copy session options", e);
    }
  }

  private long memoryInfo(Device device) {
    int ordinal = device.backend() == Backend.CUDA ? device.ordinal() : -1;
    try {
      return memoryInfos.computeIfAbsent(ordinal, unused -> NativeOrt.memoryInfo(api, ordinal));
    } catch (UnsatisfiedLinkError e) {
      throw new IllegalStateException(
          "ctxpool-onnxruntime needs ctxpool-core of its own version, in the same class loader", e);
    }
  }

  private static Field longField(Class<?> type, String name) throws NoSuchFieldException {
    Field field = type.getDeclaredField(name);
    if (field.getType() != long.class) {
      throw new NoSuchFieldException("long " + name);
    }
    field.setAccessible(true);
    return field;
  }

  private static String unsupported(String version, String why) {
    return "ctxpool-onnxruntime cannot use ONNX Runtime %s: %s. Use a version from %s"
        .formatted(version, why, TESTED);
  }
}
