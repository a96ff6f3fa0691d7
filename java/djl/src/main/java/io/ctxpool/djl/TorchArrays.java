package io.ctxpool.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.pytorch.engine.PtNDArray;
import io.ctxpool.Context;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.RetainedMemory;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.LongConsumer;

/**
 * Views and copies between buffers and PyTorch's arrays on the same device. With another engine
 * this class is never loaded, so PyTorch's jar need not be there.
 */
final class TorchArrays {
  private TorchArrays() {}

  static long tensor(NDArray array) {
    return ((PtNDArray) array).getHandle();
  }

  static NDArray view(
      Context ctx, DeviceBuffer buffer, RetainedMemory retained, NDManager manager) {
    ViewedMemory memory = new ViewedMemory(buffer, retained, manager);
    AtomicReference<NDArray> view = new AtomicReference<>();
    TorchInterop.run(
        ctx, List.of(buffer), List.of(), () -> view.set(BufferView.of(memory, manager)));
    return Objects.requireNonNull(view.get());
  }

  static void copy(Context ctx, NDArray from, DeviceBuffer to) {
    withTensor(
        ctx,
        to,
        /* written= */ true,
        tensor -> {
          if (overlaps(from, tensor, to.sizeBytes())) {
            try (NDArray scratch = from.duplicate()) {
              LibTorch.copy(tensor(scratch), tensor);
            }
          } else {
            LibTorch.copy(tensor(from), tensor);
          }
        });
  }

  static void copy(Context ctx, DeviceBuffer from, NDArray to) {
    withTensor(
        ctx,
        from,
        /* written= */ false,
        tensor -> {
          if (overlaps(to, tensor, from.sizeBytes())) {
            try (NDArray scratch = to.zerosLike()) {
              LibTorch.copy(tensor, tensor(scratch));
              LibTorch.copy(tensor(scratch), tensor(to));
            }
          } else {
            LibTorch.copy(tensor, tensor(to));
          }
        });
  }

  /** Whether several of its elements are one in memory, so that it cannot be filled in place. */
  static boolean isBroadcast(NDArray array) {
    long[] shape = array.getShape().getShape();
    for (int axis = 0; axis < shape.length; axis++) {
      if (shape[axis] > 1 && LibTorch.stride(tensor(array), axis) == 0) {
        return true;
      }
    }
    return false;
  }

  private static void withTensor(
      Context ctx, DeviceBuffer buffer, boolean written, LongConsumer code) {
    List<DeviceBuffer> it = List.of(buffer);
    try (RetainedMemory memory = buffer.retainForInterop()) {
      long address = memory.address();
      TorchInterop.run(
          ctx,
          written ? List.of() : it,
          written ? it : List.of(),
          () -> {
            long tensor =
                LibTorch.tensorOver(
                    address, buffer.dtype(), buffer.shape(), TorchInterop.placeOf(buffer.device()));
            try {
              code.accept(tensor);
            } finally {
              LibTorch.delete(tensor);
            }
          });
    }
  }

  /** PyTorch cannot tell that two tensors over one buffer share memory. */
  private static boolean overlaps(NDArray array, long denseTensor, long bytes) {
    long[] shape = array.getShape().getShape();
    long span = 1;
    for (int axis = 0; axis < shape.length; axis++) {
      span += (shape[axis] - 1) * LibTorch.stride(tensor(array), axis);
    }
    long offset = LibTorch.address(tensor(array)) - LibTorch.address(denseTensor);
    return offset < bytes && offset + span * array.getDataType().getNumOfBytes() > 0;
  }
}
