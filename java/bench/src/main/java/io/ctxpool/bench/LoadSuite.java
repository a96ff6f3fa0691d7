package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.Objects.requireNonNull;

import io.ctxpool.DType;
import io.ctxpool.GpuRuntime;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import java.util.function.Supplier;

/**
 * A new process's first load and first restore from tmpfs, and later ones. Each side's clock starts
 * once it has made one allocation on the device. Linux reads a page that was never read before more
 * slowly, so each side gets such files, and then the same ones again.
 */
final class LoadSuite {
  /** Seconds for the first, for the process until that had ended, and for a later one. */
  private record Times(Samples first, Samples sinceStart, Samples later) {
    Times and(Times more) {
      return new Times(
          first.and(more.first), sinceStart.and(more.sinceStart), later.and(more.later));
    }
  }

  private static final List<String> FILES = List.of("new files", "files read before");

  private LoadSuite() {}

  static void run(Bench bench) throws Exception {
    long bytes = Shape.bytes(bench.options);
    Supplier<Peer> loader = () -> Peer.java(bench, Loader.class);
    Map<String, Times> all = new HashMap<>();
    for (int round = 0; round < bench.repeats(3); round++) {
      Path folder = Folders.inMemory(bench.options, 3 * bytes + bytes / 8);
      Path ours = folder.resolve("ours.safetensors");
      Path theirs = folder.resolve("theirs.safetensors");
      Path checkpoint = folder.resolve("checkpoint");
      try (GpuRuntime gpu = GpuRuntime.open();
          Tensors tensors = Tensors.create(gpu, Shape.EQUAL, bytes)) {
        gpu.export(ours);
        gpu.checkpoint(checkpoint);
        gpu.export(theirs);
      }
      for (String files : FILES) {
        all.merge(
            files, time(() -> Peer.python(bench, true, "loads.py"), theirs, bytes), Times::and);
        all.merge("load, " + files, time(loader, ours, bytes), Times::and);
        all.merge("restore, " + files, time(loader, checkpoint, bytes), Times::and);
      }
      Folders.delete(folder);
    }
    for (String files : FILES) {
      for (String name : List.of("load, " + files, "restore, " + files)) {
        report(name, requireNonNull(all.get(name)), requireNonNull(all.get(files)), bytes / 1e9);
      }
    }
  }

  private static Times time(Supplier<Peer> process, Path path, long bytes)
      throws InterruptedException {
    double started = System.currentTimeMillis() / 1e3;
    try (Peer peer = process.get()) {
      Peer.Reply reply = peer.ask("load", path, bytes);
      return new Times(reply.get(0), reply.get(1).map(ended -> ended - started), reply.get(2));
    }
  }

  private static void report(String name, Times ours, Times peer, double gigabytes) {
    Row.of("first " + name, ours.first.per(gigabytes), "GB/s")
        .beside("InstantTensor", peer.first.per(gigabytes))
        .print();
    Row.of("  from the start of the process", ours.sinceStart, "s")
        .beside("InstantTensor", peer.sinceStart)
        .print();
    Row.of("  later ones", ours.later.per(gigabytes), "GB/s")
        .beside("InstantTensor", peer.later.per(gigabytes))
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
        StringJoiner later = new StringJoiner(",");
        for (int i = 0; i < 3; i++) {
          gpu.buffers().values().forEach(buffer -> buffer.close());
          later.add(String.valueOf(Timing.seconds(load)));
        }
        System.out.println("ok " + first + " " + ended + " " + later);
      } catch (RuntimeException e) {
        System.out.println("error " + e);
      }
    }
  }
}
