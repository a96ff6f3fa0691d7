package io.ctxpool.examples;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.ctxpool.ContextPool;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Base64;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.ExecutionException;
import java.util.stream.Stream;

/**
 * Runs {@link Training} to its end, runs it again and kills it with SIGKILL, restarts it, and
 * checks that the kill made no difference. With the argument {@code serve}, runs {@link Serving}
 * instead. The exit code is 1 if a check fails.
 */
public final class Demo {
  private static final String MIDWAY = "checkpoint 5;";
  private static final int KILLED = 128 + 9;

  private Demo() {}

  public static void main(String[] args)
      throws IOException, InterruptedException, ExecutionException {
    boolean serves = List.of(args).equals(List.of("serve"));
    if (args.length > 0 && !serves) {
      System.err.println("Usage: demo [serve]");
      System.exit(2);
    }
    Path folder = Files.createTempDirectory("ctxpool-demo-");
    boolean passed;
    try {
      passed = serves ? Serving.run(folder) : survivesAKill(folder);
    } finally {
      try (Stream<Path> files = Files.walk(folder)) {
        files.sorted(Comparator.reverseOrder()).forEach(file -> file.toFile().delete());
      }
    }
    System.exit(passed ? 0 : 1);
  }

  private static boolean survivesAKill(Path folder) throws IOException, InterruptedException {
    var whole = launch("An uninterrupted run", folder.resolve("whole"), "finish");
    var killed = launch("The same, killed midway", folder.resolve("killed"), "wait");
    var resumed = launch("A new JVM carries on", folder.resolve("killed"), "finish");

    System.out.println();
    double accuracy = Double.parseDouble(resumed.getOrDefault("accuracy", "0"));
    boolean passed = check("the new JVM restored a checkpoint", resumed.containsKey("restored"));
    passed &= check("held-out accuracy is 95% or more", accuracy >= 0.95);
    passed &=
        check(
            "weights are bit-identical to the uninterrupted run's",
            same("weights", whole, resumed));
    passed &=
        check("restored buffers are at their old addresses", same("addresses", killed, resumed));
    return passed;
  }

  /** Runs a {@link Child}, shows its progress, and returns its facts. */
  private static Map<String, String> launch(String title, Path directory, String mode)
      throws IOException, InterruptedException {
    System.out.println(title);
    List<String> command = new ArrayList<>();
    command.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
    command.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
    command.addAll(List.of("-cp", System.getProperty("java.class.path"), Child.class.getName()));
    command.addAll(List.of(directory.toString(), mode));
    Process child = new ProcessBuilder(command).redirectErrorStream(true).start();

    Map<String, String> facts = new HashMap<>();
    try (BufferedReader output = child.inputReader(UTF_8)) {
      for (String line = output.readLine(); line != null; line = output.readLine()) {
        String[] fact = line.split(" ", 3);
        if (line.equals("@ waiting")) {
          child.destroyForcibly();
          System.out.println("  SIGKILL");
          break;
        } else if (line.startsWith("@ ")) {
          facts.put(fact[1], fact[2]);
        } else {
          System.out.println("  " + line);
        }
      }
    }
    int code = child.waitFor();
    if (code != (mode.equals("wait") ? KILLED : 0)) {
      throw new IllegalStateException("the training JVM ended with exit code " + code);
    }
    return facts;
  }

  private static boolean same(String fact, Map<String, String> one, Map<String, String> other) {
    String value = one.get(fact);
    return value != null && value.equals(other.get(fact));
  }

  private static boolean check(String claim, boolean holds) {
    System.out.println((holds ? "ok      " : "FAILED  ") + claim);
    return holds;
  }

  /** Trains, and tells the launcher what it checks in marked lines. */
  static final class Child {
    private Child() {}

    public static void main(String[] args) throws IOException {
      boolean victim = args[1].equals("wait");
      try (GpuRuntime gpu = GpuRuntime.open()) {
        double accuracy = Training.run(gpu, Path.of(args[0]), line -> watch(gpu, line, victim));
        System.out.println("@ accuracy " + accuracy);
        System.out.println("@ weights " + bits(gpu, gpu.buffer("weights")));
      }
    }

    private static void watch(GpuRuntime gpu, String line, boolean victim) {
      System.out.println(line);
      if (line.startsWith("restored")) {
        System.out.println("@ restored yes");
        printAddresses(gpu);
      } else if (victim && line.startsWith(MIDWAY)) {
        printAddresses(gpu);
        // The rest takes so little time that it could be over before the signal came.
        System.out.println("@ waiting");
        try {
          System.in.read();
        } catch (IOException e) {
          throw new UncheckedIOException(e);
        }
      }
    }

    private static void printAddresses(GpuRuntime gpu) {
      Map<String, Long> addresses = new TreeMap<>();
      gpu.buffers().forEach((name, buffer) -> addresses.put(name, buffer.address()));
      System.out.println("@ addresses " + addresses);
    }

    private static String bits(GpuRuntime gpu, DeviceBuffer buffer) {
      byte[] bytes = new byte[Math.toIntExact(buffer.sizeBytes())];
      try (ContextPool pool = gpu.limitedPool(1, 1);
          Lease ctx = pool.acquire(0)) {
        ctx.download(buffer, bytes);
      }
      return Base64.getEncoder().encodeToString(bytes);
    }
  }
}
