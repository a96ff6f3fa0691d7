package hello;

import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import io.ctxpool.spark.CtxpoolPlugin;
import io.ctxpool.spark.GpuTask;
import java.util.List;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;

/** Sums squares, each computed in a task's lease. */
public class Hello {
  public static void main(String[] args) {
    SparkConf conf =
        new SparkConf()
            .set("spark.ui.enabled", "false")
            .set("spark.plugins", CtxpoolPlugin.class.getName());
    try (JavaSparkContext spark = new JavaSparkContext("local[2]", "hello", conf)) {
      System.out.println(
          spark.parallelize(List.of(4f, 12f)).map(Hello::square).reduce(Double::sum));
    }
  }

  private static double square(float value) {
    GpuTask task = GpuTask.current();
    try (Lease ctx = task.acquire()) {
      DeviceBuffer x = task.allocate(DType.F32, 1);
      ctx.upload(x, new float[] {value});
      return ctx.blas().dot(x, x);
    }
  }
}
