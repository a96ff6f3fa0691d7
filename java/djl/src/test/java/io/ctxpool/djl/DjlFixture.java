package io.ctxpool.djl;

import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDManager;
import ai.djl.util.Utils;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeAll;

/**
 * Gives each test a runtime, a pool, and a manager of the engine on the class path. PyTorch's is on
 * the runtime's device.
 */
abstract class DjlFixture {
  final GpuRuntime gpu = GpuRuntime.builder().devices(0).open();
  final ContextPool pool = gpu.limitedPool(2, 2);
  final boolean isPyTorch = Engine.getInstance().getEngineName().equals("PyTorch");
  final Device device = isPyTorch ? TorchInterop.placeOf(gpu.device(0)) : Device.cpu();
  final NDManager manager = NDManager.newBaseManager(device);

  @BeforeAll
  static void startNoEngineThatWouldUseTheNetwork() {
    assertTrue(Utils.isOfflineMode(), "set DJL_OFFLINE=true");
  }

  @AfterEach
  void close() {
    manager.close();
    gpu.close();
  }
}
