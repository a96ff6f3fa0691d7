package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.engine.Engine;
import ai.djl.engine.StandardCapabilities;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import io.ctxpool.Backend;
import io.ctxpool.Context;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Interop;
import java.util.List;
import java.util.function.Consumer;

/**
 * Runs PyTorch's work in an interop block.
 *
 * <p>Note [Fork and join]. Outside a block DJL works on PyTorch's own stream, which a context's
 * stream never waits for by itself. So a block starts behind that stream's work, and that stream
 * goes on behind the block's. Arrays can then cross a block's edges either way, and PyTorch's
 * allocator, which reuses memory on the stream that first had it, never reuses it too soon. Neither
 * wait holds up the host.
 *
 * <p>That covers one thread. While a block is open, memory that one side allocated and the other
 * has used must not be freed, since another thread could reuse it on the first side at once.
 */
final class TorchInterop {
  private static final String ENGINE = "PyTorch";

  private TorchInterop() {}

  static boolean isPyTorch(NDManager manager) {
    return manager.getEngine().getEngineName().equals(ENGINE);
  }

  /** DJL keeps an array of strings in Java, with no tensor behind it. */
  static boolean isTensor(NDArray array) {
    return isPyTorch(array.getManager()) && array.getDataType() != DataType.STRING;
  }

  /** DJL's name for the place where this device's buffers are. */
  static Device placeOf(io.ctxpool.Device device) {
    return device.backend() == Backend.CUDA ? Device.gpu(device.ordinal()) : Device.cpu();
  }

  /** Loads the engine, and refuses one that could not work on the device. */
  static void checkEngine(io.ctxpool.Device device) {
    if (!Engine.hasEngine(ENGINE)) {
      throw new IllegalStateException("this needs PyTorch: add ai.djl.pytorch:pytorch-engine");
    }
    Engine engine = Engine.getEngine(ENGINE);
    if (placeOf(device).isGpu() && !engine.hasCapability(StandardCapabilities.CUDA)) {
      throw new IllegalStateException(
          "PyTorch cannot use %s, as %s has no CUDA; add a pytorch-native jar that has"
              .formatted(device, LibTorch.file("cpu").getParent()));
    }
  }

  static void run(Context ctx, List<DeviceBuffer> reads, List<DeviceBuffer> writes, Runnable code) {
    runWithInterop(ctx, reads, writes, lent -> code.run());
  }

  /** For code that may {@link #startWriting}. */
  static void runWithInterop(
      Context ctx, List<DeviceBuffer> reads, List<DeviceBuffer> writes, Consumer<Interop> code) {
    Device place = placeOf(ctx.device());
    if (place.isGpu()) {
      ctx.interop(
          reads,
          writes,
          lent -> onStream(lent.streamHandle(), place.getDeviceId(), () -> code.accept(lent)));
    } else {
      // On the CPU PyTorch works at once, not on the stream. The empty block puts the stream behind
      // other contexts' work on the buffers, so that waiting for it waits for them too.
      ctx.interop(reads, writes, lent -> {});
      ctx.synchronize();
      ctx.interop(reads, writes, code);
    }
  }

  static void startWriting(Context ctx, Interop lent, List<DeviceBuffer> buffers) {
    lent.startWriting(buffers);
    if (!placeOf(ctx.device()).isGpu()) {
      ctx.synchronize();
    }
  }

  private static void onStream(long stream, int ordinal, Runnable code) {
    CudaDriver.keepPrimaryContext(ordinal);
    long outer = LibTorch.currentStream(ordinal);
    CudaDriver.order(outer, stream);
    try {
      LibTorch.withStream(stream, ordinal, code);
    } finally {
      CudaDriver.order(stream, outer);
    }
  }
}
