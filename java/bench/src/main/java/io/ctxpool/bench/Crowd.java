package io.ctxpool.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLongArray;

/**
 * Throughput of more threads than there are cores. JMH overstates that many times over, as each
 * thread's clock starts only once it has a core; this counts all operations against one clock.
 */
final class Crowd {
  /** Longs between counters, so that no two share a cache line. */
  private static final int STRIDE = 16;

  private Crowd() {}

  /** Operations a second over all threads, on JMH's schedule. */
  static double perSecond(Bench bench, int threads, Timing.Work operation) throws Exception {
    return perSecond(bench, threads, operation, () -> {});
  }

  static double perSecond(Bench bench, int threads, Timing.Work operation, Runnable afterWarmUp)
      throws Exception {
    operation.run(); // The first may open the device, which outlasts the warm-up.
    AtomicLongArray counts = new AtomicLongArray((threads + 1) * STRIDE);
    AtomicBoolean stop = new AtomicBoolean();
    CountDownLatch start = new CountDownLatch(1);
    List<FutureTask<Long>> workers = new ArrayList<>();
    for (int thread = 1; thread <= threads; thread++) {
      int counter = thread * STRIDE;
      FutureTask<Long> worker =
          new FutureTask<>(
              () -> {
                start.await();
                long count = 0;
                while (!stop.get()) {
                  operation.run();
                  counts.setOpaque(counter, ++count);
                }
                return count;
              });
      workers.add(worker);
      new Thread(worker).start();
    }
    start.countDown();
    double[] rates;
    try {
      Thread.sleep(Jmh.warmUps() * Jmh.millis(bench));
      afterWarmUp.run();
      rates = Timing.repeat(Jmh.iterations(bench), () -> rate(counts, Jmh.millis(bench)));
    } finally {
      stop.set(true);
    }
    for (FutureTask<Long> worker : workers) {
      worker.get();
    }
    return Timing.median(rates);
  }

  private static double rate(AtomicLongArray counts, long millis) throws InterruptedException {
    long start = System.nanoTime();
    long before = sum(counts);
    Thread.sleep(millis);
    return (double) (sum(counts) - before) / Timing.since(start);
  }

  private static long sum(AtomicLongArray counts) {
    long sum = 0;
    for (int counter = 0; counter < counts.length(); counter += STRIDE) {
      sum += counts.get(counter);
    }
    return sum;
  }
}
