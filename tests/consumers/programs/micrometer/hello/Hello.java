package hello;

import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.micrometer.ContextPoolMetrics;
import io.micrometer.core.instrument.simple.SimpleMeterRegistry;

/** Prints the meter that counts a pool's leases. */
public class Hello {
  public static void main(String[] args) {
    SimpleMeterRegistry registry = new SimpleMeterRegistry();
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(1, 1)) {
      new ContextPoolMetrics(pool).bindTo(registry);
      for (int i = 0; i < 160; i++) {
        pool.acquire(0).close();
      }
      System.out.println(registry.get("ctxpool.pool.acquired").functionCounter().count());
    }
  }
}
