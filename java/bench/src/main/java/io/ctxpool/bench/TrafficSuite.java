package io.ctxpool.bench;

import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Residency;
import io.ctxpool.ResidencyStats;
import java.lang.management.GarbageCollectorMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.DoubleStream;
import java.util.stream.IntStream;

/** Serving 64 models under a limit of 16. Any failed request or wrong answer fails its row. */
final class TrafficSuite {
  private static final int MODELS = 64;
  private static final int THREADS = 32;
  private static final int CONTEXTS = 8;

  private final GpuRuntime gpu;
  private final ContextPool pool;
  private final List<Model> models;
  private final double seconds;

  private TrafficSuite(Bench bench, GpuRuntime gpu) {
    this.gpu = gpu;
    this.pool = gpu.limitedPool(CONTEXTS, CONTEXTS);
    this.models = Model.create(gpu, pool, MODELS);
    this.seconds = bench.options.number("seconds", Bench.ON_GPU ? 20 : 5);
  }

  static void run(Bench bench) throws Exception {
    if (Machine.bytesField("/proc/meminfo", "MemAvailable") < (MODELS + 4) * Model.BYTES) {
      throw new Folders.Unsuitable("the host has no room for " + MODELS + " models");
    }
    try (GpuRuntime gpu = GpuRuntime.builder().memoryLimit(16 * Model.BYTES).open()) {
      TrafficSuite suite = new TrafficSuite(bench, gpu);
      // Each gets its copy on the host, and each context its library handle.
      suite.models.forEach(model -> model.serve(suite.pool, 0));
      suite.traffic(Math.min(2, suite.seconds));
      bench.row("zipf", suite::zipf);
      bench.row("beside", suite::beside);
    }
  }

  /**
   * The seconds of the requests that found their model on the device when they began, and of the
   * others.
   */
  private record Latencies(DoubleStream.Builder hits, DoubleStream.Builder misses) {}

  private void zipf() throws Exception {
    long collections = fullCollections();
    ResidencyStats before = gpu.residencyStats();
    long start = System.nanoTime();
    List<Latencies> all = traffic(seconds);
    double elapsed = Timing.since(start);
    double[] hits = all.stream().flatMapToDouble(it -> it.hits.build()).toArray();
    double[] misses = all.stream().flatMapToDouble(it -> it.misses.build()).toArray();
    long wakes = gpu.residencyStats().wakes() - before.wakes();
    Row.of(
            "zipf, %d threads on %d contexts".formatted(THREADS, CONTEXTS),
            (hits.length + misses.length) / elapsed,
            "requests/s")
        .note(
            "%d checked, none failed; %s wakes/s"
                .formatted(hits.length + misses.length, Row.figure(wakes / elapsed)))
        .print();
    Row.of("zipf hits", Samples.of(hits).times(1e3), "ms").print();
    Row.of("zipf misses", Samples.of(misses).times(1e3), "ms").print();
    Row.of("zipf full collections", (double) (fullCollections() - collections), "count").print();
  }

  private List<Latencies> traffic(double length) throws Exception {
    double[] shares = IntStream.rangeClosed(1, MODELS).mapToDouble(rank -> 1.0 / rank).toArray();
    Arrays.parallelPrefix(shares, Double::sum);
    long start = System.nanoTime();
    List<Callable<Latencies>> clients = new ArrayList<>();
    for (int thread = 0; thread < THREADS; thread++) {
      Random random = new Random(thread + (long) (length * THREADS));
      clients.add(
          () -> {
            Latencies own = new Latencies(DoubleStream.builder(), DoubleStream.builder());
            while (Timing.since(start) < length) {
              int found = Arrays.binarySearch(shares, random.nextDouble() * shares[MODELS - 1]);
              Model model = models.get(found < 0 ? -found - 1 : found);
              boolean hit = model.scope.residency() == Residency.DEVICE;
              (hit ? own.hits : own.misses)
                  .add(Timing.seconds(() -> model.serve(pool, random.nextInt(64))));
            }
            return own;
          });
    }
    ExecutorService threads = Executors.newFixedThreadPool(THREADS);
    try {
      List<Latencies> all = new ArrayList<>();
      for (Future<Latencies> client : threads.invokeAll(clients)) {
        all.add(client.get());
      }
      return all;
    } finally {
      threads.shutdown();
    }
  }

  /** One client of one model, alone and then while two threads keep the bus full with wakes. */
  private void beside() throws Exception {
    Model hot = models.get(0);
    hot.scope.pin();
    Samples alone = requests(hot);
    AtomicBoolean stop = new AtomicBoolean();
    ExecutorService threads = Executors.newFixedThreadPool(2);
    List<Future<?>> swappers = new ArrayList<>();
    for (List<Model> half :
        List.of(models.subList(1, MODELS / 2), models.subList(MODELS / 2, MODELS))) {
      swappers.add(
          threads.submit(
              () -> {
                for (int i = 0; !stop.get(); i++) {
                  pool.acquire(half.get(i % half.size()).scope).close();
                }
              }));
    }
    long wakes = gpu.residencyStats().wakes();
    Samples beside;
    try {
      beside = requests(hot);
    } finally {
      stop.set(true);
      threads.shutdown();
    }
    for (Future<?> swapper : swappers) {
      swapper.get();
    }
    Row.of("beside " + (gpu.residencyStats().wakes() - wakes) + " swaps", beside, "ms")
        .besideTail(0.99, "alone", alone)
        .print();
  }

  private Samples requests(Model model) throws Exception {
    DoubleStream.Builder times = DoubleStream.builder();
    for (long start = System.nanoTime(); Timing.since(start) < Math.min(seconds, 3); ) {
      times.add(Timing.seconds(() -> model.serve(pool, 1)));
    }
    return Samples.of(times.build().toArray()).times(1e3);
  }

  private static long fullCollections() {
    return ManagementFactory.getGarbageCollectorMXBeans().stream()
        .filter(collector -> collector.getName().matches(".*(Old|MarkSweep).*"))
        .mapToLong(GarbageCollectorMXBean::getCollectionCount)
        .sum();
  }
}
