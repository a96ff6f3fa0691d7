package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.engine.EngineException;
import ai.djl.pytorch.jni.LibUtils;
import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.NativeLibrary;
import io.ctxpool.DType;
import java.nio.file.Path;
import java.util.Map;

/**
 * The plain C functions of the libtorch that DJL has loaded. A tensor is a handle, and the handle
 * of a DJL array is one: both are pointers to an {@code at::Tensor}.
 */
final class LibTorch {
  /** Without RTLD_GLOBAL, which would show libtorch's symbols to every later library. */
  private static final int RTLD_LAZY = 1;

  private static final Map<DType, String> TYPE_NAMES =
      Map.of(
          DType.BOOL, "bool",
          DType.U8, "uint8",
          DType.I8, "int8",
          DType.I32, "int32",
          DType.I64, "int64",
          DType.F16, "float16",
          DType.F32, "float32",
          DType.F64, "float64");

  private LibTorch() {}

  /** Whether DJL's PyTorch engine has this type. Asking it for another aborts the process. */
  static boolean has(DType dtype) {
    return TYPE_NAMES.containsKey(dtype);
  }

  /** A new row-major tensor over memory that it does not own. */
  static long tensorOver(long address, DType dtype, long[] shape, Device device) {
    long[] strides = new long[shape.length];
    long elements = 1;
    for (int axis = shape.length - 1; axis >= 0; axis--) {
      strides[axis] = Math.max(elements, 1);
      elements *= shape[axis];
    }
    long[] tensor = new long[1];
    check(
        "make a tensor over a buffer",
        Cpu.aoti_torch_create_tensor_from_blob(
            elements == 0 ? 0 : address,
            shape.length,
            shape,
            strides,
            0,
            constant("dtype_" + TYPE_NAMES.get(dtype)),
            constant(device.isGpu() ? "device_type_cuda" : "device_type_cpu"),
            device.isGpu() ? device.getDeviceId() : -1,
            tensor));
    return tensor[0];
  }

  static void delete(long tensor) {
    check("delete a tensor", Cpu.aoti_torch_delete_tensor_object(tensor));
  }

  /** The address of the first element. */
  static long address(long tensor) {
    long[] address = new long[1];
    check("give a tensor's address", Cpu.aoti_torch_get_data_ptr(tensor, address));
    return address[0];
  }

  /** In elements. */
  static long stride(long tensor, int axis) {
    long[] stride = new long[1];
    check("give a tensor's stride", Cpu.aoti_torch_get_stride(tensor, axis, stride));
    return stride[0];
  }

  /** Copies the elements, on the thread's current stream and unseen by autograd. */
  static void copy(long from, long to) {
    withoutGradients(() -> check("copy a tensor", Cpu.aoti_torch_copy_(to, from, 0)));
  }

  /** Gives a tensor the memory of another. Whoever holds it, autograd included, sees the change. */
  static void rebind(long tensor, long memory, Device device) {
    withoutGradients(
        () ->
            check(
                "move a tensor to a buffer",
                device.isGpu()
                    ? Cuda.aoti_torch_cuda_set__source_Tensor(tensor, memory)
                    : Cpu.aoti_torch_cpu_set__source_Tensor(tensor, memory)));
  }

  /** The {@code CUstream} that this OS thread's work goes to. */
  static long currentStream(int ordinal) {
    long[] stream = new long[1];
    check("give its stream", Cuda.aoti_torch_get_current_cuda_stream(ordinal, stream));
    return stream[0];
  }

  /** Runs code with another current stream. The thread must keep its OS thread meanwhile. */
  static void withStream(long stream, int ordinal, Runnable code) {
    long[] guard = new long[1];
    check("take a stream", Cuda.aoti_torch_create_cuda_stream_guard(stream, ordinal, guard));
    try {
      code.run();
    } finally {
      check("give a stream back", Cuda.aoti_torch_delete_cuda_stream_guard(guard[0]));
    }
  }

  static Path file(String part) {
    return Path.of(LibUtils.getLibtorchPath(), System.mapLibraryName("torch_" + part));
  }

  static void withoutGradients(Runnable code) {
    byte before = Cpu.aoti_torch_grad_mode_is_enabled();
    Cpu.aoti_torch_grad_mode_set_enabled((byte) 0);
    try {
      code.run();
    } finally {
      Cpu.aoti_torch_grad_mode_set_enabled(before);
    }
  }

  private static int constant(String name) {
    return Cpu.LIBRARY.getFunction("aoti_torch_" + name).invokeInt(new Object[0]);
  }

  private static void check(String action, int status) {
    if (status != 0) {
      throw new EngineException("libtorch could not " + action + "; it wrote why to stderr");
    }
  }

  private static NativeLibrary bind(Class<?> functions, String part) {
    NativeLibrary library =
        NativeLibrary.getInstance(
            file(part).toString(), Map.of(Library.OPTION_OPEN_FLAGS, RTLD_LAZY));
    Native.register(functions, library);
    return library;
  }

  private static final class Cpu {
    static final NativeLibrary LIBRARY = bind(Cpu.class, "cpu");

    static native int aoti_torch_create_tensor_from_blob(
        long data,
        long rank,
        long[] sizes,
        long[] strides,
        long offset,
        int dtype,
        int deviceType,
        int deviceIndex,
        long[] tensor);

    static native int aoti_torch_delete_tensor_object(long tensor);

    static native int aoti_torch_get_data_ptr(long tensor, long[] address);

    static native int aoti_torch_get_stride(long tensor, long axis, long[] stride);

    static native int aoti_torch_copy_(long to, long from, int nonBlocking);

    static native int aoti_torch_cpu_set__source_Tensor(long tensor, long source);

    static native byte aoti_torch_grad_mode_is_enabled();

    static native void aoti_torch_grad_mode_set_enabled(byte enabled);
  }

  /** Apart, since a libtorch for the CPU has none of these. */
  private static final class Cuda {
    static {
      bind(Cuda.class, "cuda");
    }

    static native int aoti_torch_cuda_set__source_Tensor(long tensor, long source);

    static native int aoti_torch_get_current_cuda_stream(int ordinal, long[] stream);

    static native int aoti_torch_create_cuda_stream_guard(long stream, int ordinal, long[] guard);

    static native int aoti_torch_delete_cuda_stream_guard(long guard);
  }
}
