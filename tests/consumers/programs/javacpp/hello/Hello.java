package hello;

import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.javacpp.JavaCppInterop;
import java.util.List;

/**
 * Writes a buffer through a JavaCPP pointer, as only the host back end allows, and sums squares.
 */
public class Hello {
  public static void main(String[] args) {
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(1, 1);
        Lease ctx = pool.acquire(0)) {
      DeviceBuffer x = gpu.allocate("x", 0, DType.F32, 2);
      ctx.synchronize();
      JavaCppInterop.run(ctx, List.of(), List.of(x), cuda -> cuda.floats(x).put(4f, 12f));
      System.out.println(ctx.blas().dot(x, x));
    }
  }
}
