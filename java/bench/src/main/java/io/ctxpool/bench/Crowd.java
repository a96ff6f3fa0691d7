package io.ctxpool.bench;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.HdrHistogram.Histogram;

/**
 * Threads that repeat an operation, on JMH's schedule. JMH overstates more threads than cores many
 * times over, as each thread's clock starts only once it has a core; this has one clock for all.
 */
final class Crowd {
  /** An operation that gives the nanoseconds of some part of itself. */
  interface Timed {
    long run() throws Exception;
  }

  /** For each iteration, the warm-up first. */
  private final double[] seconds;

  private final List<Histogram> totals;
  private volatile int iteration;

  private Crowd(int iterations) {
    seconds = new double[1 + iterations];
    totals = histograms();
  }

  static Samples perSecond(Bench bench, int threads, Timing.Work operation) throws Exception {
    Timed untimed =
        () -> {
          operation.run();
          return 0;
        };
    return run(bench, threads, untimed).perSecond();
  }

  static Crowd run(Bench bench, int threads, Timed operation) throws Exception {
    operation.run(); // The first may open the device, which outlasts the warm-up.
    Crowd crowd = new Crowd(Jmh.iterations(bench));
    CountDownLatch start = new CountDownLatch(1);
    List<FutureTask<List<Histogram>>> workers = new ArrayList<>();
    for (int thread = 0; thread < threads; thread++) {
      workers.add(new FutureTask<>(() -> crowd.work(start, operation)));
      new Thread(workers.get(thread)).start();
    }
    start.countDown();
    for (int i = 0; i < crowd.seconds.length; i++) {
      long millis = Jmh.millis(bench) * (i == 0 ? Jmh.warmUps() : 1);
      crowd.seconds[i] = Timing.seconds(() -> Thread.sleep(millis));
      crowd.iteration = i + 1;
    }
    for (FutureTask<List<Histogram>> worker : workers) {
      List<Histogram> own = worker.get();
      IntStream.range(0, own.size()).forEach(i -> crowd.totals.get(i).add(own.get(i)));
    }
    return crowd;
  }

  /** Operations a second over all threads, in each iteration. */
  Samples perSecond() {
    return Samples.of(
        IntStream.range(1, seconds.length)
            .mapToDouble(i -> (double) totals.get(i).getTotalCount() / seconds[i])
            .toArray());
  }

  /**
   * A percentile of the operations' times, in each iteration. Those that were still going at the
   * end count in the last.
   */
  Samples millis(double percent) {
    Histogram last = totals.get(seconds.length - 1).copy();
    last.add(totals.get(seconds.length));
    return Samples.of(
        Stream.concat(totals.subList(1, seconds.length - 1).stream(), Stream.of(last))
            .mapToDouble(each -> (double) each.getValueAtPercentile(percent) / 1e6)
            .toArray());
  }

  private List<Histogram> work(CountDownLatch start, Timed operation) throws Exception {
    List<Histogram> own = histograms();
    start.await();
    for (int now = 0; now < seconds.length; ) {
      long nanos = operation.run();
      now = iteration;
      own.get(now).recordValue(nanos);
    }
    return own;
  }

  private List<Histogram> histograms() {
    return Stream.generate(() -> new Histogram(100_000_000_000L, 2))
        .limit(seconds.length + 1)
        .toList();
  }
}
