package io.ctxpool.bench;

import static io.ctxpool.DType.U8;

import io.ctxpool.ContextPool;
import io.ctxpool.Device;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.Lease;
import java.util.Arrays;
import java.util.Random;
import java.util.stream.LongStream;

/** Anonymous buffers of random sizes, beside C++ that calls the driver's own pool. */
final class AllocationSuite {
  private static final int TEMPORARIES = 16;

  /** From 1 KiB to 64 MiB, with as many in each doubling. */
  private static final long[] SIZES =
      new Random(1)
          .doubles(1024, 10, Bench.ON_GPU ? 26 : 16)
          .mapToLong(power -> (long) Math.pow(2, power))
          .toArray();

  private final Bench bench;
  private final Peer driver;
  private final Device device = Shared.GPU.device(0);

  private AllocationSuite(Bench bench, Peer driver) {
    this.bench = bench;
    this.driver = driver;
  }

  static void run(Bench bench) throws InterruptedException {
    try (Peer driver = Peer.cuda(bench, /* needed= */ true, "memory.cpp");
        ContextPool pool = Shared.GPU.limitedPool(1, 1)) {
      driver.awaitStart();
      AllocationSuite suite = new AllocationSuite(bench, driver);
      bench.row("close", () -> suite.row("close", 1, 0, suite::closeEach).print());
      bench.row(
          "temporaries",
          () ->
              suite
                  .row("temporaries, 16 a lease", TEMPORARIES, 0, () -> temporaries(pool))
                  .print());
      bench.row(
          "used", () -> suite.row("used, after zeroing", 1, 1, () -> suite.use(pool)).print());
    }
  }

  private Row row(String name, int held, int used, Timing.Work all) throws Exception {
    Samples ours = Crowd.perSecond(bench, 1, all).times(SIZES.length / 1e6);
    Object[] words =
        LongStream.concat(LongStream.of(held, used), Arrays.stream(SIZES)).boxed().toArray();
    return Row.of(name, ours, "M/s")
        .beside("cuMemAllocAsync", Jmh.ask(bench, driver, "allocate", words).get(0).times(1e-6));
  }

  private void closeEach() {
    for (long size : SIZES) {
      device.allocateUninitialized(U8, size).close();
    }
  }

  private static void temporaries(ContextPool pool) {
    for (int first = 0; first < SIZES.length; first += TEMPORARIES) {
      try (Lease ctx = pool.acquire(0)) {
        for (int i = first; i < first + TEMPORARIES; i++) {
          var unused = ctx.temporary(U8, SIZES[i]);
        }
      }
    }
  }

  private void use(ContextPool pool) {
    try (Lease ctx = pool.acquire(0)) {
      DeviceBuffer out = ctx.temporary(U8, 1024);
      for (long size : SIZES) {
        try (DeviceBuffer zeros = device.allocate(U8, size)) {
          ctx.copy(zeros.slice(0, 1024), out);
        }
      }
      ctx.synchronize();
    }
  }
}
