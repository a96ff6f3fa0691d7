package io.ctxpool.bench;

import io.ctxpool.GpuRuntime;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.TimeUnit;

/**
 * {@code bench [SUITE...] [name=value...]}. Each suite gets a JVM of its own, so that one that
 * crashes or hangs costs no other, and none inherits another's heap or device memory. The exit code
 * tells of errors, not of speed.
 */
public final class Main {
  private static final List<Suite> SUITES =
      List.of(
          // The first touch of each page of the heap would outlast the warm-up.
          new Suite("pool", PoolSuite::run, "-Xms1g", "-XX:+AlwaysPreTouch"),
          new Suite("crowd", CrowdSuite::run, "-Xms2g", "-XX:+AlwaysPreTouch"),
          new Suite("compute", ComputeSuite::run, "-Xms1g", "-XX:+AlwaysPreTouch"),
          new Suite("allocate", AllocationSuite::run, "-Xms1g", "-XX:+AlwaysPreTouch"),
          // Unlike G1, this collector has to wait for native code that holds on to an array.
          new Suite("copy", CopySuite::run, "-Xms4g", "-XX:+UseParallelGC"),
          new Suite("save", SaveSuite::run),
          new Suite("overlap", OverlapSuite::run),
          new Suite("load", LoadSuite::run),
          new Suite("disk", DiskSuite::run),
          new Suite("bucket", BucketSuite::run),
          new Suite("suspend", SuspendSuite::run),
          new Suite("serve/wake", WakeSuite::run),
          new Suite("serve/traffic", TrafficSuite::run, "-Xms2g"),
          new Suite("serve/scopes", ScopesSuite::run),
          new Suite("control", ControlSuite::run),
          new Suite("devices/product", DevicesSuite::product),
          new Suite("devices/partitions", DevicesSuite::partitions),
          new Suite("devices/tasks", DevicesSuite::tasks, "-Xms2g"),
          new Suite("growth", GrowthSuite::run));

  private Main() {}

  public static void main(String[] args) throws IOException, InterruptedException {
    List<String> settings = new ArrayList<>();
    List<Suite> suites = new ArrayList<>();
    Options options;
    try {
      for (String arg : args) {
        if (arg.contains("=")) {
          settings.add(arg);
        } else {
          suites.addAll(find(arg));
        }
      }
      options = new Options(settings);
    } catch (IllegalArgumentException e) {
      System.err.println(e.getMessage() + "\nUsage: bench [SUITE...] [name=value...]");
      System.err.println("Suites: " + SUITES.stream().map(Suite::name).toList());
      System.err.print(Options.help());
      System.exit(2);
      return;
    }
    System.exit(runAll(suites.isEmpty() ? SUITES : suites, options) ? 0 : 1);
  }

  /** The suite of this name, or those that have it before a slash. */
  private static List<Suite> find(String name) {
    List<Suite> found =
        SUITES.stream().filter(suite -> (suite.name() + "/").startsWith(name + "/")).toList();
    if (found.isEmpty()) {
      throw new IllegalArgumentException("There is no suite \"" + name + "\"");
    }
    return found;
  }

  private static boolean runAll(List<Suite> suites, Options options)
      throws IOException, InterruptedException {
    Path work = Files.createTempDirectory("ctxpool-bench-");
    Runtime.getRuntime().addShutdownHook(new Thread(() -> cleanUp(work, options)));
    boolean passed = true;
    // This opens no device, but keeps the driver loaded between suites.
    try (GpuRuntime gpu = GpuRuntime.open()) {
      System.out.println(Machine.describe(gpu));
      for (Suite suite : suites) {
        List<String> flags = new ArrayList<>(suite.jvmFlags());
        flags.add("-Dctxpool.backend=" + gpu.backend());
        flags.add("-Dbench.work=" + work);
        passed &= launch(suite, flags, options);
        Folders.deleteScratch(work, options);
      }
    }
    return passed;
  }

  private static boolean launch(Suite suite, List<String> flags, Options options)
      throws IOException, InterruptedException {
    List<String> args = new ArrayList<>(List.of(suite.name()));
    args.addAll(options.asTyped());
    System.out.println("-- " + suite.name());
    long start = System.nanoTime();
    Process child = new ProcessBuilder(Machine.java(flags, Child.class, args)).inheritIO().start();
    boolean ended = child.waitFor((long) options.number("limit", 180), TimeUnit.SECONDS);
    if (!ended) {
      Machine.kill(child);
    }
    int code = child.waitFor();
    String outcome = !ended ? "TIMED OUT" : code == 0 ? "done" : "FAILED with exit code " + code;
    System.out.printf("-- %s %s in %.0f s%n", suite.name(), outcome, Timing.since(start));
    return code == 0;
  }

  private static void cleanUp(Path work, Options options) {
    ProcessHandle.current().descendants().forEach(ProcessHandle::destroyForcibly);
    Folders.deleteScratch(work, options);
    Folders.delete(work);
  }

  /** Runs one suite in this JVM. */
  static final class Child {
    private Child() {}

    public static void main(String[] args) {
      Bench bench = new Bench(new Options(List.of(args).subList(1, args.length)));
      bench.attempt(args[0], () -> find(args[0]).get(0).body().run(bench));
      System.exit(bench.failed() ? 1 : 0);
    }
  }
}
