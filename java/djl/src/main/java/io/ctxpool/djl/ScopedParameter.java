package io.ctxpool.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.nn.Parameter;
import ai.djl.pytorch.engine.PtNDArray;
import ai.djl.pytorch.jni.JniUtils;
import io.ctxpool.Context;
import io.ctxpool.DeviceBuffer;
import java.util.List;

/**
 * A model's parameter whose elements live in a named buffer. Its array stays the same object, and
 * the same tensor, so a trainer or a TorchScript module that holds it needs no telling.
 */
final class ScopedParameter {
  private final String name;
  private final Parameter parameter;
  private final NDArray array;
  private final ViewedMemory memory;

  /** The parameter moves in at the first {@link #bind}. */
  ScopedParameter(String name, Parameter parameter, DeviceBuffer buffer) {
    this.name = name;
    this.parameter = parameter;
    this.array = parameter.getArray();
    this.memory = new ViewedMemory(buffer, buffer.retainForInterop(), array.getManager());
  }

  String name() {
    return name;
  }

  /** The optimizer's key for it, which differs from run to run. */
  String id() {
    return parameter.getId();
  }

  boolean isTrained() {
    return parameter.requiresGradient();
  }

  DeviceBuffer buffer() {
    return memory.buffer();
  }

  /**
   * Puts the array in the buffer if it is elsewhere, as it is at first and after {@link
   * NDArray#set}.
   *
   * @param keepArray whether the array has the values to keep, rather than the buffer
   */
  @SuppressWarnings("ReferenceEquality")
  void bind(Context ctx, boolean keepArray) {
    if (!parameter.isInitialized() || parameter.getArray() != array) {
      throw new IllegalStateException(
          "the parameter %s has been closed or loaded anew; load a model before its trainer opens"
              .formatted(name));
    }
    long tensor = TorchArrays.tensor(array);
    if (LibTorch.address(tensor) == memory.address() || array.isEmpty()) {
      return;
    }
    if (keepArray) {
      TorchArrays.copy(ctx, array, buffer());
    }
    // A block of its own, so that the copy has been joined before its source is freed.
    TorchInterop.run(
        ctx,
        List.of(buffer()),
        List.of(),
        () -> {
          long inBuffer = memory.newTensor();
          try {
            LibTorch.rebind(tensor, inBuffer, array.getDevice());
          } finally {
            LibTorch.delete(inBuffer);
          }
        });
  }

  void dropGradient() {
    JniUtils.zeroGrad((PtNDArray) array);
  }
}
