package io.ctxpool.bench;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.ctxpool.GpuRuntime;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** The host: what it is, and how to start processes on it. */
final class Machine {
  static final int CORES = Runtime.getRuntime().availableProcessors();

  private Machine() {}

  static String describe(GpuRuntime gpu) {
    return "%s, %d x %s, %.0f GiB; %d cores of %s; JDK %s"
        .formatted(
            gpu.backend(),
            gpu.devices().size(),
            gpu.device(0).name(),
            gpu.device(0).totalBytes() / 0x1p30,
            CORES,
            field("/proc/cpuinfo", "model name"),
            System.getProperty("java.version"));
  }

  /** The value on the first {@code name: value} line of a file in /proc, or "unknown". */
  static String field(String file, String name) {
    try {
      return Files.readAllLines(Path.of(file)).stream()
          .filter(line -> line.startsWith(name))
          .map(line -> line.substring(line.indexOf(':') + 1).strip())
          .findFirst()
          .orElse("unknown");
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  /** The bytes in a field of /proc that is given in kB. */
  static long bytesField(String file, String name) {
    return Long.parseLong(field(file, name).replace(" kB", "")) << 10;
  }

  /** The command for a JVM like this one. */
  static List<String> java(List<String> flags, Class<?> main, List<String> args) {
    List<String> command = new ArrayList<>();
    command.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
    command.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
    if (Runtime.version().feature() >= 23) {
      command.add("--sun-misc-unsafe-memory-access=allow"); // For JMH.
    }
    command.addAll(flags);
    command.addAll(List.of("-cp", System.getProperty("java.class.path"), main.getName()));
    command.addAll(args);
    return command;
  }

  /** Runs a command to its end and gives its output. */
  static String output(List<String> command) throws IOException, InterruptedException {
    return output(new ProcessBuilder(command));
  }

  static String output(ProcessBuilder command) throws IOException, InterruptedException {
    Process process = command.redirectErrorStream(true).start();
    String output = new String(process.getInputStream().readAllBytes(), UTF_8).strip();
    if (process.waitFor() != 0) {
      throw new IllegalStateException(command.command().get(0) + " failed: " + output);
    }
    return output;
  }

  static void kill(Process process) {
    process.descendants().forEach(ProcessHandle::destroyForcibly);
    process.destroyForcibly();
  }
}
