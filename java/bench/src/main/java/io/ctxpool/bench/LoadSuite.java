package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.ctxpool.DType;
import io.ctxpool.GpuRuntime;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.function.Supplier;

/**
 * A new process's first load and first restore from tmpfs, and later ones. Each side's clock starts
 * once it has made one allocation on the device. Linux reads a page that was never read before more
 * slowly, so each side gets such files, and then the same ones again.
 */
final class LoadSuite {
  /** Seconds for the first, for the process until that had ended, and for a later one. */
  private record Times(double first, double sinceStart, double later) {}

  private LoadSuite() {}

  static void run(Bench bench) throws Exception {
    long bytes = Shape.bytes(bench.options);
    Path folder = Folders.inMemory(bench.options, 3 * bytes + bytes / 8);
    Path ours = folder.resolve("ours.safetensors");
    Path theirs = folder.resolve("theirs.safetensors");
    Path checkpoint = folder.resolve("checkpoint");
    try (GpuRuntime gpu = GpuRuntime.open();
        Tensors tensors = Tensors.create(gpu, Shape.EQUAL, bytes)) {
      gpu.export(ours);
      gpu.checkpoint(checkpoint);
      if (Peer.allowed(bench)) {
        gpu.export(theirs);
      }
    }
    Supplier<Peer> loader = () -> Peer.java(bench, Loader.class);
    for (String files : new String[] {"new files", "files read before"}) {
      Times peer = time(() -> Peer.python(bench, true, "loads.py"), "load", theirs, bytes);
      report("load, " + files, time(loader, "load", ours, bytes), peer, bytes);
      report("restore, " + files, time(loader, "restore", checkpoint, bytes), peer, bytes);
    }
  }

  private static Times time(Supplier<Peer> process, String what, Path path, long bytes)
      throws InterruptedException {
    double started = System.currentTimeMillis() / 1e3;
    try (Peer peer = process.get()) {
      Peer.Reply reply = peer.ask(what, path, bytes);
      return new Times(reply.get(0), reply.get(1) - started, reply.get(2));
    }
  }

  private static void report(String name, Times ours, Times peer, long bytes) {
    Row.of("first " + name, bytes / 1e9 / ours.first, "GB/s")
        .beside("InstantTensor", bytes / 1e9 / peer.first)
        .atLeast(1.05)
        .print();
    Row.of("  from the start of the process", ours.sinceStart, "s")
        .beside("InstantTensor", peer.sinceStart)
        .print();
    Row.of("  later ones", bytes / 1e9 / ours.later, "GB/s")
        .beside("InstantTensor", bytes / 1e9 / peer.later)
        .atLeast(1.1)
        .print();
  }

  /** Answers one request, as peers/loads.py does, and checks every word. */
  static final class Loader {
    private Loader() {}

    public static void main(String[] args) throws Exception {
      try (GpuRuntime gpu = GpuRuntime.open()) {
        gpu.device(0).allocate(DType.F32, 1).close();
        System.out.println("ok");
        String[] request =
            new BufferedReader(new InputStreamReader(System.in, UTF_8)).readLine().split("\t", -1);
        Path path = Path.of(request[1]);
        Timing.Work load =
            Files.isDirectory(path) ? () -> gpu.restore(path) : () -> gpu.load(path, 0);
        double first = Timing.seconds(load);
        double ended = System.currentTimeMillis() / 1e3;
        Tensors tensors = new Tensors(gpu, Shape.EQUAL, Long.parseLong(request[2]));
        tensors.verify();
        double[] later = new double[5];
        for (int i = 0; i < later.length; i++) {
          gpu.buffers().values().forEach(buffer -> buffer.close());
          later[i] = Timing.seconds(load);
        }
        System.out.println("ok " + first + " " + ended + " " + Timing.median(later));
      } catch (RuntimeException e) {
        System.out.println("error " + e);
      }
    }
  }
}
