package io.ctxpool.bench;

import io.ctxpool.GpuRuntime;
import io.ctxpool.SuspendLevel;
import java.util.List;
import java.util.stream.IntStream;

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
                ? peer.ask("pinned", suite.bytes, bench.repeats(3))
                : Peer.Reply.NONE;
        driver =
            bench.wants("full")
                ? peer.ask("checkpoint", suite.bytes, 1 + bench.repeats(3))
                : Peer.Reply.NONE;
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
    Cycles cycles = cycles(gpu, tensors, shape, SuspendLevel.MEMORY, bench.repeats(3));
    double back = copies.get(0).median();
    cycles
        .row("memory " + shape)
        .beside("two pinned copies", copies.get(1).map(out -> out + back))
        .print();
  }

  private void full(GpuRuntime gpu, Tensors tensors, Shape shape, Peer.Reply driver)
      throws Exception {
    Cycles cycles = cycles(gpu, tensors, shape, SuspendLevel.FULL, bench.repeats(3));
    cycles.row("full " + shape).beside("the driver alone", driver.get(0).warm()).print();
    if (cycles.firstTime) {
      Row.of("  the first time", cycles.both().first(), "s")
          .beside("the driver alone", driver.get(0).first())
          .print();
    }
    Row.of("full " + shape + ", left on the GPU", cycles.leftMib, "MiB").print();
  }

  /** The seconds of each suspend and each resume. */
  private static final class Cycles {
    final double[] out;
    final double[] back;
    double leftMib = Double.NaN;
    boolean firstTime;

    Cycles(int count) {
      out = new double[count];
      back = new double[count];
    }

    Samples both() {
      return Samples.of(
          IntStream.range(0, out.length).mapToDouble(i -> out[i] + back[i]).toArray());
    }

    Row row(String name) {
      return Row.of(name + ", out and back", both().warm(), "s")
          .note("out " + Samples.of(out).warm());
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
