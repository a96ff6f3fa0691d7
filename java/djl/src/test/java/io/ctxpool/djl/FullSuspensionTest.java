package io.ctxpool.djl;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import io.ctxpool.ChildJvm;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.SuspendLevel;
import io.ctxpool.djl.TrainingRun.Method;
import java.util.Map;
import org.junit.jupiter.api.Test;

class FullSuspensionTest {
  /** In a process of its own, since the driver is locked for all of it. */
  static final class Sleeper {
    public static void main(String[] args) throws Exception {
      try (GpuRuntime gpu = GpuRuntime.builder().devices(0).open()) {
        ContextPool pool = gpu.limitedPool(1, 1);
        Device device = TorchInterop.placeOf(gpu.device(0));
        try (TrainingRun whole = new TrainingRun(gpu.scope("a"), pool, device, Method.ADAM, 1);
            TrainingRun paused = new TrainingRun(gpu.scope("b"), pool, device, Method.ADAM, 1)) {
          Map<String, String> expected = whole.finish(3);
          paused.trainTo(7);
          gpu.suspend(SuspendLevel.FULL);
          gpu.resume();
          assertEquals(expected, paused.finish(3));
          System.out.println("equal");
        }
      }
    }
  }

  @Test
  void aRunThatLeftTheDeviceAltogetherEqualsAnUnbrokenOne() throws Exception {
    String output = ChildJvm.of(Sleeper.class).run();
    assertTrue(output.contains("equal"), output);
  }
}
