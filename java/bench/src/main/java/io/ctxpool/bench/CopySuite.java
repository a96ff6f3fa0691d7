package io.ctxpool.bench;

import static io.ctxpool.bench.CopyBenchmarks.BYTES;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;

/** Uploads and downloads beside the driver's own, and what they do to the garbage collector. */
final class CopySuite {
  private static final int COLLECTIONS = 15;

  private CopySuite() {}

  static void run(Bench bench) throws InterruptedException {
    try (Peer peer = Peer.cuda(bench, bench.wants("pinned", "array"), "memory.cpp")) {
      CopyBenchmarks.prepare();
      peer.awaitStart();
      bench.row("pinned", () -> compare(bench, peer, "pinned", "Pinned", "pinned"));
      bench.row("pinned", () -> compare(bench, peer, "pinned, by future", "Future", "pinned"));
      bench.row("array", () -> compare(bench, peer, "array float[]", "Array", "pageable"));
    }
    CopyBenchmarks copies = new CopyBenchmarks();
    bench.row("gc", () -> stalls("upload", copies::uploadArray));
    bench.row("gc", () -> stalls("download", copies::downloadArray));
  }

  private static void compare(Bench bench, Peer peer, String name, String method, String baseline)
      throws Exception {
    Peer.Reply seconds = peer.ask(baseline, BYTES, Jmh.iterations(bench));
    String[] directions = {"upload", "download"};
    for (int i = 0; i < directions.length; i++) {
      Samples ours = new Jmh(bench, CopyBenchmarks.class, directions[i] + method).perSecond();
      Row.of(
              "%s %s, %d MiB".formatted(name, directions[i], BYTES >> 20),
              ours.times(BYTES / 1e9),
              "GB/s")
          .beside(baseline + " copy", seconds.get(i).per(BYTES / 1e9))
          .print();
    }
  }

  /**
   * Asks for collections while another thread transfers without a break. If a transfer held the
   * collector or a safepoint up, the longest would take nearly a whole transfer more than usual.
   */
  private static void stalls(String direction, Runnable transfer) throws Exception {
    Samples length = Samples.seconds(3, transfer::run);
    Samples idle = collections();
    AtomicBoolean stop = new AtomicBoolean();
    CompletableFuture<?> transfers =
        CompletableFuture.runAsync(
            () -> {
              while (!stop.get()) {
                transfer.run();
              }
            });
    Samples beside;
    try {
      beside = collections();
    } finally {
      stop.set(true);
      transfers.join();
    }
    Row.of("gc beside a float[] " + direction, beside.times(1e3), "ms")
        .besideTail(1, "alone", idle.times(1e3))
        .note("the transfer takes " + length.times(1e3))
        .print();
  }

  /** The seconds from asking for each collection until it is over, safepoint included. */
  private static Samples collections() throws Exception {
    return Samples.take(
        COLLECTIONS,
        () -> {
          Thread.sleep(7);
          return Timing.seconds(System::gc);
        });
  }
}
