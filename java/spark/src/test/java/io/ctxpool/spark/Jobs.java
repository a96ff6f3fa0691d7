package io.ctxpool.spark;

import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.management.ManagementFactory;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.stream.IntStream;
import javax.management.JMException;
import javax.management.MBeanServer;
import javax.management.ObjectName;
import org.apache.spark.api.java.JavaRDD;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.api.java.function.Function;

/** Small jobs, whose tasks are told their partition, and ways to see what came of them. */
final class Jobs {
  private Jobs() {}

  static <T> JavaRDD<T> tasks(JavaSparkContext spark, int count, Function<Integer, T> task) {
    return partitions(spark, count).map(task);
  }

  static <T> JavaRDD<T> together(JavaSparkContext spark, int count, Function<Integer, T> task) {
    return BarrierStage.mapPartitions(
        partitions(spark, count), rows -> List.of(task.call(rows.next())).iterator());
  }

  private static JavaRDD<Integer> partitions(JavaSparkContext spark, int count) {
    return spark.parallelize(IntStream.range(0, count).boxed().toList(), count);
  }

  /** Each executor's metrics, by process id, once every slot of the cluster is free. */
  static Map<Long, Map<String, Long>> metricsByExecutor(JavaSparkContext cluster) {
    Map<Long, Map<String, Long>> all = new HashMap<>();
    together(cluster, Sparks.SLOTS, unused -> Map.of(pid(), metrics()))
        .collect()
        .forEach(all::putAll);
    return all;
  }

  /** What Spark's JMX sink shows of the plugin in this process. */
  static Map<String, Long> metrics() throws JMException {
    MBeanServer server = ManagementFactory.getPlatformMBeanServer();
    Map<String, Long> figures = new HashMap<>();
    for (ObjectName bean : server.queryNames(new ObjectName("metrics:*"), null)) {
      String[] name =
          bean.getKeyProperty("name").split("\\.plugin\\.io\\.ctxpool\\.spark\\.\\w+\\.", 2);
      if (name.length == 2) {
        String attribute = bean.getKeyProperty("type").equals("gauges") ? "Value" : "Count";
        figures.put(name[1], (Long) server.getAttribute(bean, attribute));
      }
    }
    return figures;
  }

  static long pid() {
    return ProcessHandle.current().pid();
  }

  /** Waits for as long as the test may take, or a minute in an executor. */
  static void until(Callable<Boolean> condition) throws Exception {
    for (int round = 0; !condition.call(); round++) {
      assertTrue(round < 6000, "it never happened");
      Thread.sleep(10);
    }
  }
}
