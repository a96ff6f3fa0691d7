package io.ctxpool.onnxruntime;

import ai.onnxruntime.OnnxTensorLike;
import ai.onnxruntime.OrtException;
import io.ctxpool.Device;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.RetainedMemory;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** Values by name as ONNX Runtime takes them, with a tensor over each buffer among them. */
final class Tensors implements AutoCloseable {
  /** Kernels that read several elements at once fault on less, and that would poison the GPU. */
  private static final int ALIGNMENT = 16;

  private record View(
      String name, DeviceBuffer buffer, RetainedMemory memory, OnnxTensorLike tensor) {}

  final Map<String, OnnxTensorLike> byName = new LinkedHashMap<>();
  final List<DeviceBuffer> buffers = new ArrayList<>();
  long elements;
  private final List<View> views = new ArrayList<>();

  /** {@code role} is what the values are, for messages. */
  static Tensors of(OrtInternals ort, Device device, String role, Map<String, ?> values)
      throws OrtException {
    Tensors tensors = new Tensors();
    try {
      for (Map.Entry<String, ?> entry : values.entrySet()) {
        String name = entry.getKey();
        if (entry.getValue() instanceof DeviceBuffer buffer) {
          tensors.addView(ort, device, role, name, buffer);
        } else if (entry.getValue() instanceof OnnxTensorLike tensor && !tensor.isClosed()) {
          tensors.byName.put(name, tensor);
          tensors.elements += tensor.getInfo().getNumElements();
        } else if (entry.getValue() instanceof OnnxTensorLike) {
          throw new IllegalStateException(label(role, name) + " is a tensor that has been closed");
        } else {
          Object value = entry.getValue();
          throw new IllegalArgumentException(
              label(role, name)
                  + " must be an OnnxTensor or a DeviceBuffer, not "
                  + (value == null ? null : value.getClass().getSimpleName()));
        }
      }
      return tensors;
    } catch (OrtException | RuntimeException e) {
      tensors.close();
      throw e;
    }
  }

  private void addView(
      OrtInternals ort, Device device, String role, String name, DeviceBuffer buffer)
      throws OrtException {
    if (!buffer.device().equals(device)) {
      throw new IllegalArgumentException(
          "%s is %s, but the model is on device %d of its runtime"
              .formatted(label(role, name), buffer, device.index()));
    }
    RetainedMemory memory = buffer.retain();
    try {
      if (memory.address() % ALIGNMENT != 0) {
        throw new IllegalArgumentException(
            "%s is a slice that does not start on a multiple of %d bytes. Copy it to a buffer of its own"
                .formatted(label(role, name), ALIGNMENT));
      }
      OnnxTensorLike tensor = ort.tensor(buffer, memory.address());
      views.add(new View(name, buffer, memory, tensor));
      byName.put(name, tensor);
    } catch (OrtException | RuntimeException e) {
      memory.close();
      throw e;
    }
    buffers.add(buffer);
    elements += buffer.elements();
  }

  /** ONNX Runtime may write an output before it has read what lies there. */
  void checkApartFrom(Tensors others) {
    for (View own : views) {
      long start = own.memory.address();
      for (View other : others.views) {
        long otherStart = other.memory.address();
        if (!own.equals(other)
            && start < otherStart + other.buffer.sizeBytes()
            && otherStart < start + own.buffer.sizeBytes()) {
          throw new IllegalArgumentException(
              "%s shares memory with \"%s\". Give it a buffer of its own"
                  .formatted(label("output", own.name), other.name));
        }
      }
    }
  }

  /** Closes the tensors that it made. */
  @Override
  public void close() {
    for (View view : views) {
      view.tensor.close();
      view.memory.close();
    }
  }

  private static String label(String role, String name) {
    return role + " \"" + name + "\"";
  }
}
