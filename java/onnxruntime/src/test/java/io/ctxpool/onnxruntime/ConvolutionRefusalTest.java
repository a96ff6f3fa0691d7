package io.ctxpool.onnxruntime;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.onnxruntime.OnnxTensor;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.OutOfDeviceMemoryException;
import io.ctxpool.Refusals;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;

/** A CUDA convolution plans for each new shape after it has allocated its output. */
class ConvolutionRefusalTest extends OnnxFixture {
  private final byte[] bytes = Models.convolutional();

  @Test
  void aRefusalAtAnyAllocationForANewShapeLeavesTheModelRight() throws Exception {
    List<Map<String, OnnxTensor>> batches = List.of(input(2, 3, 32, 32), input(5, 3, 32, 32));
    List<float[]> expected = List.of(plain(bytes, batches.get(0)), plain(bytes, batches.get(1)));
    int nth = 2;
    try (OnnxModel model = open(evictable("model"), bytes)) {
      for (boolean refused = true; refused; nth++) {
        try (Refusals refusals = new Refusals(nth)) {
          assertClose(expected.get(nth % 2), run(model, batches.get(nth % 2)));
          refused = false;
        } catch (OutOfDeviceMemoryException e) {
          refused = true;
        }
        assertClose(expected.get(nth % 2), run(model, batches.get(nth % 2)));
      }
    }
    assertTrue(nth > 8, "only " + nth + " allocations");
  }

  @Test
  void aRefusalWithNothingLeftToMapLeavesTheModelRight() throws Exception {
    reopen(GpuRuntime.builder().mappedLimit(256 * MIB));
    Map<String, OnnxTensor> images = input(128, 3, 32, 32);
    try (OnnxModel model = open(gpu, bytes)) {
      try (DeviceBuffer rest = gpu.device(0).allocate(DType.U8, 250 * MIB)) {
        assertThrows(OutOfDeviceMemoryException.class, () -> model.run(images));
        assertTrue(gpu.device(0).memoryStats().mappedBytes() <= 256 * MIB);
      }
      assertClose(plain(bytes, images), run(model, images));
    }
    assertEquals(0, used());
  }
}
