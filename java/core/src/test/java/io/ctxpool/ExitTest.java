package io.ctxpool;

import static io.ctxpool.Concurrently.start;
import static io.ctxpool.Concurrently.until;
import static io.ctxpool.Failures.assertMentions;
import static io.ctxpool.RuntimeFixture.MIB;
import static io.ctxpool.RuntimeFixture.oneDevice;

import java.util.concurrent.CountDownLatch;
import org.junit.jupiter.api.Test;

/** The JVM exits, with its own code, whatever its daemon threads are doing in the library. */
class ExitTest {
  @Test
  void returningFromMainWithNothingClosedExits() throws Exception {
    ChildJvm.of(Busy.class).args("return").run();
  }

  @Test
  void systemExitKeepsItsCodeThoughACallIsStuckInTheDriver() throws Exception {
    try (ChildJvm child = ChildJvm.of(Busy.class).args("exit").start()) {
      child.expectExit(42);
    }
  }

  @Test
  void aShutdownHookCanCloseTheRuntimeUnderRunningCallsOnSigterm() throws Exception {
    try (ChildJvm child = ChildJvm.of(Busy.class).args("hook").start()) {
      child.awaitLine("ready");
      child.terminate();
      assertMentions(child.expectExit(143), "closed by the hook");
    }
  }

  static final class Busy {
    public static void main(String[] args) throws InterruptedException {
      GpuRuntime gpu = oneDevice().open(/* faulty= */ true);
      ContextPool pool = gpu.limitedPool(2, 2);
      for (int i = 0; i < 3; i++) {
        // The first is large enough for native helper threads to attach to the JVM.
        byte[] bytes = new byte[i == 0 ? 32 * MIB : 1000];
        start("busy-" + i, () -> workForEver(pool, bytes));
      }
      until("all are at work", () -> pool.stats().acquired() > 10);
      switch (args[0]) {
        case "exit" -> {
          Faults.hold(gpu.handle, "free_memory");
          start("stuck", gpu.device(0)::freeBytes);
          until("it is in the driver", () -> Faults.calls(gpu.handle, "free_memory") > 0);
          System.exit(42);
        }
        case "hook" -> {
          Runnable close =
              () -> {
                gpu.close();
                System.out.println("closed by the hook");
              };
          Runtime.getRuntime().addShutdownHook(new Thread(close));
          System.out.println("ready");
          new CountDownLatch(1).await();
        }
        default -> {}
      }
    }

    private static Object workForEver(ContextPool pool, byte[] bytes) {
      while (true) {
        try (Lease ctx = pool.acquire();
            DeviceBuffer buffer = ctx.device().allocate(DType.U8, bytes.length)) {
          ctx.upload(buffer, bytes);
          ctx.synchronizeAsync().join();
          ctx.download(buffer, bytes);
        }
      }
    }

    private Busy() {}
  }
}
