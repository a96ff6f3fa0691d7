package io.ctxpool.bench;

import io.ctxpool.GpuRuntime;
import io.ctxpool.SuspendLevel;
import java.util.List;

/** Suspending and resuming, beside two pinned copies and beside the driver's checkpoint alone. */
final class SuspendSuite {
  private final Bench bench;
  private final long bytes;
  private final double usedByOthers;

  private SuspendSuite(Bench bench) throws Exception {
    this.bench = bench;
    this.bytes = Shape.bytes(bench.options);
    this.usedByOthers = usedMib();
  }

  static void run(Bench bench) throws Exception {
    SuspendSuite suite = new SuspendSuite(bench);
    System.out.println(Row.figure(suite.bytes / 0x1p30) + " GiB");
    try (GpuRuntime gpu = GpuRuntime.open()) {
      Peer.Reply copies;
      Peer.Reply driver;
      // The peer has to be gone before the GPU can be seen to be empty.
      try (Peer peer = Peer.cuda(bench, bench.wants("memory", "full"), "memory.cpp")) {
        var unused = gpu.device(0).freeBytes(); // Opens the device while the peer compiles.
        copies =
            bench.wants("memory")
                ? peer.ask("pinned", suite.bytes, bench.repeats(2))
                : Peer.Reply.NONE;
        driver = bench.wants("full") ? peer.ask("checkpoint", suite.bytes) : Peer.Reply.NONE;
      }
      for (Shape shape : Shape.chosen(bench.options)) {
        bench.attempt(
            "suspend " + shape,
            () -> {
              try (Tensors tensors = Tensors.create(gpu, shape, suite.bytes)) {
                bench.row("memory", () -> suite.memory(gpu, tensors, shape, copies));
                bench.row("full", () -> suite.full(gpu, tensors, shape, driver));
              }
            });
      }
    }
  }

  private void memory(GpuRuntime gpu, Tensors tensors, Shape shape, Peer.Reply copies)
      throws Exception {
    Cycles cycles = cycles(gpu, tensors, shape, SuspendLevel.MEMORY, bench.repeats(2));
    cycles
        .row("memory " + shape)
        .beside("two pinned copies", rate(copies.get(0) + copies.get(1)))
        .atLeast(0.9)
        .print();
  }

  private void full(GpuRuntime gpu, Tensors tensors, Shape shape, Peer.Reply driver)
      throws Exception {
    Cycles cycles = cycles(gpu, tensors, shape, SuspendLevel.FULL, bench.repeats(1));
    cycles
        .row("full " + shape)
        .beside("the driver alone", rate(driver.get(0) + driver.get(1)))
        .atLeast(3.5)
        .print();
    Row.of("full " + shape + ", left on the GPU", cycles.leftMib, "MiB").atMost(0).print();
  }

  /** The seconds of each suspend and each resume. */
  private final class Cycles {
    final double[] out;
    final double[] back;
    double leftMib = Double.NaN;
    boolean firstTime;

    Cycles(int count) {
      out = new double[count];
      back = new double[count];
    }

    Row row(String name) {
      double down = Timing.warmMedian(out);
      double up = Timing.warmMedian(back);
      return Row.of(name, rate(down + up), "GB/s")
          .note(
              "out+back %.2f+%.2f s, %s %.2f+%.2f"
                  .formatted(
                      down, up, firstTime ? "first time with pinning" : "first", out[0], back[0]));
    }
  }

  /** Only the first shape starts with no pinned memory, as pinning is the same for them all. */
  private Cycles cycles(
      GpuRuntime gpu, Tensors tensors, Shape shape, SuspendLevel level, int repeats)
      throws Exception {
    Cycles cycles = new Cycles(1 + repeats);
    cycles.firstTime = shape == Shape.chosen(bench.options).get(0);
    if (cycles.firstTime) {
      gpu.reservePinned(0);
    }
    for (int i = 0; i <= repeats; i++) {
      if (i == repeats) {
        tensors.changeAll(); // Or a stale copy from an earlier cycle would pass the check.
      }
      cycles.out[i] = Timing.seconds(() -> gpu.suspend(level));
      try {
        if (i == 0 && level == SuspendLevel.FULL) {
          cycles.leftMib = usedMib() - usedByOthers;
        }
      } finally {
        cycles.back[i] = Timing.seconds(gpu::resume);
      }
    }
    tensors.verify();
    return cycles;
  }

  private double rate(double roundTripSeconds) {
    return 2 * bytes / 1e9 / roundTripSeconds;
  }

  /** The memory in use on all the GPUs, as seen from outside this process. */
  private static double usedMib() throws Exception {
    if (!Bench.ON_GPU) {
      return Double.NaN;
    }
    return Machine.output(
            List.of("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"))
        .lines()
        .mapToDouble(line -> line.strip().matches("\\d+") ? Double.parseDouble(line) : Double.NaN)
        .sum();
  }
}
