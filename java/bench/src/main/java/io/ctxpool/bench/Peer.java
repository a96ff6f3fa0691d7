package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import org.jspecify.annotations.Nullable;

/**
 * A baseline in another process. It is compiled and started in the background, then idles until it
 * is asked, so that its start-up is paid once and it runs right after the row it is compared with.
 *
 * <p>It reads one request a line, with tabs between the words. To its start and to each request it
 * answers {@code ok} and some figures, {@code skip} and a reason, or {@code error} and a reason. A
 * figure is its samples, with commas between them. peers/peer.h does that for C++.
 */
final class Peer implements AutoCloseable {
  /** The figures of an answer. None has any samples if the peer was skipped or failed. */
  static final class Reply {
    static final Reply NONE = new Reply(List.of());
    private final List<String> figures;

    private Reply(List<String> figures) {
      this.figures = figures;
    }

    Samples get(int index) {
      return figures.isEmpty()
          ? Samples.of()
          : Samples.of(
              Arrays.stream(figures.get(index).split(",", -1))
                  .mapToDouble(Double::parseDouble)
                  .toArray());
    }
  }

  private static final int PATIENCE_SECONDS = 90;

  private final Bench bench;
  private final String name;
  private final Thread starter;
  private volatile @Nullable Process process;
  private volatile @Nullable Path errors;

  private Peer(Bench bench, String name, boolean wanted, Callable<List<String>> command) {
    this.bench = bench;
    this.name = "peer " + name;
    this.starter = new Thread(wanted ? () -> start(command) : () -> {});
    starter.start();
  }

  /** Starts peers/FILE, compiled by nvcc with {@code flags}, if it is {@code needed}. */
  static Peer cuda(Bench bench, boolean needed, String file, String... flags) {
    if (needed && !Bench.ON_GPU) {
      System.out.println("peer " + file + ": skipped, it needs a GPU");
    }
    boolean wanted = needed && Bench.ON_GPU && allowed(bench);
    return new Peer(bench, file, wanted, () -> compile("nvcc", file, flags));
  }

  /** Starts peers/FILE, which is plain C++, whatever {@code peers=} says. */
  static Peer cpp(Bench bench, String file) {
    return new Peer(bench, file, /* wanted= */ true, () -> compile("c++", file));
  }

  /** Starts a JVM like this one, whatever {@code peers=} says. */
  static Peer java(Bench bench, Class<?> main) {
    return new Peer(
        bench,
        main.getSimpleName(),
        /* wanted= */ true,
        () -> Machine.java(List.of(), main, List.of()));
  }

  /** Starts peers/FILE in the Python that RUN_PYTHON names, if it is {@code needed}. */
  static Peer python(Bench bench, boolean needed, String file) {
    String python = Objects.requireNonNullElse(System.getenv("RUN_PYTHON"), "python3");
    String device = Bench.ON_GPU ? "cuda" : "cpu";
    return new Peer(
        bench, file, needed && allowed(bench), () -> List.of(python, source(file), device));
  }

  /** Waits until it is idle. Call this before timing anything. */
  void awaitStart() throws InterruptedException {
    starter.join();
  }

  /** Has it measure something. A failure is printed, and gives no samples. */
  Reply ask(Object... words) throws InterruptedException {
    awaitStart();
    Process running = process;
    if (running == null) {
      return Reply.NONE;
    }
    try {
      String request = Arrays.stream(words).map(String::valueOf).collect(Collectors.joining("\t"));
      running.getOutputStream().write((request + "\n").getBytes(UTF_8));
      running.getOutputStream().flush();
      return read(running);
    } catch (IOException e) {
      bench.fail(name, e.toString());
      process = null;
      return Reply.NONE;
    }
  }

  /** Ends it, and waits until its memory is free. */
  @Override
  public void close() {
    try {
      awaitStart();
      Process running = process;
      process = null;
      if (running != null) {
        Machine.kill(running);
        running.waitFor();
      }
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    }
  }

  static boolean allowed(Bench bench) {
    return bench.options.text("peers", "on").equals("on");
  }

  private static String source(String file) {
    return Path.of(System.getProperty("bench.peers", "java/bench/peers"), file).toString();
  }

  private static List<String> compile(String compiler, String file, String... flags)
      throws IOException, InterruptedException {
    Path binary = Bench.work().resolve(file + ".bin");
    if (!Files.exists(binary)) {
      List<String> command = new ArrayList<>(List.of(compiler, "-O2", "-std=c++17", source(file)));
      command.addAll(List.of("-o", binary.toString(), "-lpthread", "-ldl"));
      command.addAll(List.of(flags));
      Machine.output(command);
    }
    return List.of(binary.toString());
  }

  private void start(Callable<List<String>> command) {
    try {
      Path log = Files.createTempFile(Bench.work(), "peer", ".log");
      errors = log;
      Process started = new ProcessBuilder(command.call()).redirectError(log.toFile()).start();
      if (read(started) == Reply.NONE) {
        Machine.kill(started);
      } else {
        process = started;
      }
    } catch (Exception e) {
      String why = String.valueOf(e.getMessage());
      if (why.startsWith("Cannot run program")) {
        System.out.println(name + ": skipped, " + why);
      } else {
        bench.fail(name, why);
      }
    }
  }

  private Reply read(Process running) throws IOException {
    CompletableFuture<Void> watchdog =
        CompletableFuture.runAsync(
            () -> Machine.kill(running),
            CompletableFuture.delayedExecutor(PATIENCE_SECONDS, TimeUnit.SECONDS));
    try {
      BufferedReader answers = running.inputReader(UTF_8);
      for (String line = answers.readLine(); line != null; line = answers.readLine()) {
        String[] words = line.split(" ", -1);
        switch (words[0]) {
          case "ok" -> {
            return new Reply(Arrays.stream(words).skip(1).toList());
          }
          case "skip" -> System.out.println(name + ": skipped," + line.substring(4));
          case "error" -> bench.fail(name, line.substring(5).strip());
          default -> {
            continue; // A library's chatter.
          }
        }
        return Reply.NONE;
      }
    } finally {
      watchdog.cancel(false);
    }
    String log = new String(Files.readAllBytes(Objects.requireNonNull(errors)), UTF_8).strip();
    throw new IOException("it died or hung: " + log.substring(Math.max(0, log.length() - 500)));
  }
}
