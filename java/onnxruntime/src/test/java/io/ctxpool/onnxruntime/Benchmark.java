package io.ctxpool.onnxruntime;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import io.ctxpool.Backend;
import io.ctxpool.ContextPool;
import io.ctxpool.Device;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Scope;
import io.ctxpool.ScopeOptions;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.concurrent.atomic.LongAdder;
import java.util.stream.IntStream;

/**
 * {@link OnnxModel} beside a stock session, on a model of MiniLM's shapes with random weights.
 *
 * <p>The arguments choose among {@code batches}, {@code single}, {@code wake}, {@code many} and
 * {@code reopen}. The properties are {@code bench.seconds} for each rate, {@code bench.many} and
 * {@code bench.reopens} for those counts, and {@code bench.small} for a model that suits a CPU.
 */
public final class Benchmark {
  private static final OrtEnvironment ORT = OrtEnvironment.getEnvironment();
  private static final boolean SMALL = Boolean.getBoolean("bench.small");
  private static final long WINDOW_NANOS =
      (long) (1e9 * Double.parseDouble(System.getProperty("bench.seconds", "3")));
  private static final int SLICES = 5;
  private static final int CROWD = 256;
  private static final int CONTEXTS = 8;

  private interface Request {
    void send(SplittableRandom random) throws OrtException;
  }

  private final GpuRuntime gpu;
  private final ContextPool pool;
  private final Device card;
  private final Path file;

  private Benchmark(GpuRuntime gpu, Path file, int contexts) {
    this.gpu = gpu;
    this.pool = gpu.limitedPool(contexts, contexts);
    this.card = gpu.device(0);
    this.file = file;
  }

  public static void main(String[] args) throws Exception {
    Path file = Files.createTempFile("encoder", ".onnx");
    file.toFile().deleteOnExit();
    for (String part :
        args.length > 0 ? List.of(args) : List.of("wake", "single", "many", "reopen", "batches")) {
      // What an open could leak does not depend on the size of its model.
      Files.write(
          file,
          SMALL || part.equals("reopen")
              ? Models.encoder(1000, 64, 1)
              : Models.encoder(30522, 384, 6));
      GpuRuntime.Builder builder = GpuRuntime.builder().devices(0);
      if (part.equals("many")) {
        builder.memoryLimit(SMALL ? 2L << 20 : 2L << 30);
      }
      try (GpuRuntime gpu = builder.open()) {
        // Single texts are bound by the CPU, so they gain from more contexts, as stock does from
        // threads.
        Benchmark benchmark = new Benchmark(gpu, file, part.equals("single") ? 14 : CONTEXTS);
        System.out.printf(
            "== %s: ONNX Runtime %s, %s, a model of %d MiB%n",
            part, ORT.getVersion(), gpu.device(0).name(), Files.size(file) >> 20);
        // CUDA loads each kernel when it is first used, and that is no one side's cost.
        benchmark.openAndRunStock();
        switch (part) {
          case "batches" -> benchmark.rates(32);
          case "single" -> benchmark.rates(1);
          case "wake" -> benchmark.wake();
          case "many" -> benchmark.many();
          case "reopen" -> benchmark.reopen();
          default -> throw new IllegalArgumentException("there is no part named " + part);
        }
      }
    }
  }

  private void rates(int batch) throws Exception {
    try (OnnxTensor ids = tokens(batch)) {
      Map<String, OnnxTensor> inputs = Map.of("x", ids);
      long free = card.freeBytes();
      try (OnnxModel model = open("model")) {
        measure("ctxpool", CROWD, batch, free, random -> model.run(inputs).close());
      }
      gpu.trim();
      for (int threads : new int[] {4, CONTEXTS, 16, CROWD}) {
        free = card.freeBytes();
        try (OrtSession session = openStock()) {
          measure("stock", threads, batch, free, random -> session.run(inputs).close());
        }
      }
    }
  }

  private void wake() throws Exception {
    long[] reopens = new long[7];
    long[] wakes = new long[51];
    try (OnnxTensor ids = tokens(1);
        OnnxModel model = open("model")) {
      for (int i = 0; i < wakes.length; i++) {
        gpu.scope("model").evict();
        long start = System.nanoTime();
        model.run(Map.of("x", ids)).close();
        wakes[i] = System.nanoTime() - start;
      }
      System.out.printf("the scope holds %d MiB%n", gpu.sizeBytes() >> 20);
    }
    for (int i = 0; i < reopens.length; i++) {
      reopens[i] = openAndRunStock();
    }
    System.out.printf(
        "wake and answer %.2f ms (%.2f to %.2f); open and answer %.1f ms (%.1f to %.1f); %.1f times"
            + " sooner%n",
        millis(wakes, 0.5),
        millis(wakes, 0),
        millis(wakes, 1),
        millis(reopens, 0.5),
        millis(reopens, 0),
        millis(reopens, 1),
        millis(reopens, 0.5) / millis(wakes, 0.5));
  }

  private void many() throws Exception {
    int count = Integer.getInteger("bench.many", 100);
    long free = card.freeBytes();
    List<OnnxModel> models = new ArrayList<>();
    try (OnnxTensor ids = tokens(1)) {
      Map<String, OnnxTensor> inputs = Map.of("x", ids);
      for (int i = 0; i < count; i++) {
        models.add(open("model" + i));
      }
      reportOutside("opened", count, free);
      for (OnnxModel model : models) {
        model.run(inputs).close();
      }
      reportOutside("run once", count, free);
      measure(
          "ctxpool", 64, 1, free, random -> models.get(random.nextInt(count)).run(inputs).close());
      reportOutside("after the load", count, free);
      System.out.println(gpu.residencyStats());
    }
  }

  private void reportOutside(String when, int models, long freeBefore) {
    long outside = freeBefore - card.freeBytes() - card.memoryStats().mappedBytes();
    System.out.printf(
        "%s: %.1f MiB a model outside the limit%n", when, outside / 1048576.0 / models);
  }

  private void reopen() throws Exception {
    try (OnnxTensor ids = tokens(1)) {
      repeat(
          "ctxpool",
          random -> {
            try (OnnxModel model = open("model");
                Scope scope = gpu.scope("model")) {
              model.run(Map.of("x", ids)).close();
            }
          });
    }
    repeat("stock", random -> openAndRunStock());
  }

  private void repeat(String who, Request request) throws Exception {
    int count = Integer.getInteger("bench.reopens", 1000);
    long free = card.freeBytes();
    for (int i = 1; i <= count; i++) {
      request.send(new SplittableRandom(i));
      if (i % (count / 5) == 0) {
        System.gc();
        System.out.printf(
            "%s, after %d: %d MiB on the card, %s%n",
            who, i, (free - card.freeBytes()) >> 20, residentMemory());
      }
    }
  }

  /**
   * Counts the requests that end in the second of two windows, each thread sending one after
   * another. The rate is the median, least and most of that window's slices.
   */
  private void measure(String who, int threads, int batch, long freeBefore, Request request)
      throws InterruptedException {
    long from = System.nanoTime() + WINDOW_NANOS;
    long to = from + WINDOW_NANOS;
    LongAdder failed = new LongAdder();
    AtomicLongArray counts = new AtomicLongArray(SLICES);
    List<List<Long>> times = new ArrayList<>();
    List<Thread> senders = new ArrayList<>();
    for (int i = 0; i < threads; i++) {
      List<Long> own = new ArrayList<>();
      SplittableRandom random = new SplittableRandom(i);
      times.add(own);
      senders.add(
          new Thread(
              () -> {
                for (long start = System.nanoTime(), end; start < to; start = end) {
                  try {
                    request.send(random);
                    end = System.nanoTime();
                    if (end > from && end <= to) {
                      own.add(end - start);
                      counts.incrementAndGet((int) ((end - from - 1) * SLICES / WINDOW_NANOS));
                    }
                  } catch (OrtException | RuntimeException e) {
                    if (failed.sum() == 0) {
                      System.out.println(e);
                    }
                    failed.increment();
                    end = System.nanoTime();
                  }
                }
              }));
    }
    senders.forEach(Thread::start);
    long peak = 0;
    while (System.nanoTime() < to) {
      Thread.sleep(100);
      peak = Math.max(peak, freeBefore - card.freeBytes());
    }
    for (Thread sender : senders) {
      sender.join();
    }
    long[] all = times.stream().flatMap(List::stream).mapToLong(Long::longValue).toArray();
    double[] rates =
        IntStream.range(0, SLICES)
            .mapToDouble(slice -> 1e9 * counts.get(slice) * batch * SLICES / WINDOW_NANOS)
            .sorted()
            .toArray();
    System.out.printf(
        "%s, %d threads: %.0f texts/s (%.0f to %.0f), p50 %.1f ms, p99 %.1f ms, peak %d MiB, %d"
            + " failed%n",
        who,
        threads,
        rates[SLICES / 2],
        rates[0],
        rates[SLICES - 1],
        millis(all, 0.5),
        millis(all, 0.99),
        peak >> 20,
        failed.sum());
  }

  private OnnxModel open(String name) throws OrtException {
    return OnnxModel.open(
        gpu.scope(name, ScopeOptions.builder().evictable(true).build()), pool, file);
  }

  private OrtSession openStock() throws OrtException {
    try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
      if (gpu.backend() == Backend.CUDA) {
        options.setIntraOpNumThreads(1);
        options.addCUDA(card.ordinal());
      }
      return ORT.createSession(file.toString(), options);
    }
  }

  /** Returns the nanoseconds to the first answer. */
  private long openAndRunStock() throws OrtException {
    long start = System.nanoTime();
    try (OrtSession session = openStock();
        OnnxTensor ids = tokens(1)) {
      session.run(Map.of("x", ids)).close();
      return System.nanoTime() - start;
    }
  }

  private static OnnxTensor tokens(int texts) throws OrtException {
    long[][] ids = new long[texts][];
    Arrays.setAll(
        ids, text -> new SplittableRandom(text).longs(SMALL ? 16 : 128, 0, 1000).toArray());
    return OnnxTensor.createTensor(ORT, ids);
  }

  private static double millis(long[] nanos, double quantile) {
    long[] sorted = Arrays.stream(nanos).sorted().toArray();
    return sorted.length == 0
        ? Double.NaN
        : sorted[(int) Math.round(quantile * (sorted.length - 1))] / 1e6;
  }

  private static String residentMemory() throws IOException {
    return Files.readAllLines(Path.of("/proc/self/status")).stream()
        .filter(line -> line.startsWith("VmRSS"))
        .map(line -> Long.parseLong(line.replaceAll("\\D", "")) / 1024 + " MiB resident")
        .findFirst()
        .orElseThrow();
  }
}
