package io.ctxpool.bench;

import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/** The {@code name=value} arguments. */
final class Options {
  private record Known(String name, String pattern, String help) {}

  private static final String NUMBER = "(?=.*[1-9])\\d+(\\.\\d+)?";
  private static final String COUNT = "[1-9]\\d{0,5}";
  private static final String SHAPE = "(equal|single|mixed)";

  private static final List<Known> KNOWN =
      List.of(
          new Known("rows", ".+", "only rows whose names start with one of these, as in a,b"),
          new Known("peers", "on|off", "off skips the C++ and Python baselines"),
          new Known("repeats", COUNT, "how many measurements each median is of"),
          new Known("millis", COUNT, "the length of a JMH iteration (250)"),
          new Known("shapes", SHAPE + "(," + SHAPE + ")*", "some of equal,single,mixed"),
          new Known("gib", NUMBER, "the GiB in a checkpoint (8 on a GPU)"),
          new Known("seconds", NUMBER, "how long traffic is served for (20 on a GPU)"),
          new Known("tmpfs", ".+", "a folder in memory (/dev/shm)"),
          new Known("disk", ".+", "a folder on a disk (/var/tmp)"),
          new Known("weights", ".+", "a safetensors file of trained weights, to compress"),
          new Known("limit", NUMBER, "the seconds after which a suite is stopped (180)"));

  private final List<String> typed;
  private final Map<String, String> values = new HashMap<>();

  Options(List<String> typed) {
    this.typed = List.copyOf(typed);
    for (String setting : typed) {
      String[] parts = setting.split("=", 2);
      if (KNOWN.stream().noneMatch(k -> k.name.equals(parts[0]) && parts[1].matches(k.pattern))) {
        throw new IllegalArgumentException("Unknown option or bad value: " + setting);
      }
      values.put(parts[0], parts[1]);
    }
  }

  static String help() {
    return KNOWN.stream()
        .map(known -> "  %-9s%s\n".formatted(known.name, known.help))
        .collect(Collectors.joining());
  }

  List<String> asTyped() {
    return typed;
  }

  String text(String name, String otherwise) {
    return values.getOrDefault(name, otherwise);
  }

  double number(String name, double otherwise) {
    String value = values.get(name);
    return value == null ? otherwise : Double.parseDouble(value);
  }

  List<String> list(String name, String otherwise) {
    return Arrays.asList(text(name, otherwise).split(",", -1));
  }
}
