package io.ctxpool.spark;

import io.ctxpool.FatalDeviceException;
import io.ctxpool.IllegalAccess;
import io.ctxpool.Lease;
import io.ctxpool.NeedsGpu;
import java.io.IOException;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.java.function.VoidFunction;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Order;

/** The same losses, with executors that share a real GPU and a kernel that really faults. */
@NeedsGpu
@Order(5)
class GpuExecutorLossTest extends ExecutorLossTest {
  private static JavaSparkContext spark;

  @BeforeAll
  static void start() throws IOException {
    spark = Sparks.gpuCluster();
  }

  @AfterAll
  static void close() {
    spark.close();
  }

  @Override
  JavaSparkContext cluster() {
    return spark;
  }

  @Override
  VoidFunction<GpuTask> stickyError() {
    return task -> {
      try (Lease ctx = task.acquire()) {
        IllegalAccess.launch(task.runtime(), ctx);
        ctx.synchronize();
      } catch (FatalDeviceException swallowed) {
        // As a careless task would.
      }
    };
  }

  @Override
  String cause() {
    return "CUDA_ERROR_ILLEGAL_ADDRESS";
  }
}
