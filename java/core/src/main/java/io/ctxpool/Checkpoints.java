package io.ctxpool;

import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;

/** Looks at a checkpoint directory, with no runtime and no GPU. */
public final class Checkpoints {
  private static final int FIELDS = 7;

  private Checkpoints() {}

  /** The committed generations, oldest first. A directory that does not exist has none. */
  public static List<Generation> generations(Path directory) {
    return generations(Location.of(directory));
  }

  /** As {@link #generations(Path)}, in a folder or an object store. */
  public static List<Generation> generations(Location directory) {
    String path = open(directory);
    String[] all = Operation.get(operation -> NativeCheckpoints.generations(path));
    return IntStream.range(0, all.length / FIELDS)
        .mapToObj(at -> new Generation(Arrays.copyOfRange(all, at * FIELDS, (at + 1) * FIELDS)))
        .toList();
  }

  /** Marks a generation so that retention spares it, or takes the mark off. */
  public static void keep(Path directory, long generation, boolean kept) {
    keep(Location.of(directory), generation, kept);
  }

  /** As {@link #keep(Path, long, boolean)}, in a folder or an object store. */
  public static void keep(Location directory, long generation, boolean kept) {
    String path = open(directory);
    Operation.run(operation -> NativeCheckpoints.keep(path, generation, kept));
  }

  /**
   * Checks every byte of the newest generation. No later checkpoint links to a shard that fails.
   *
   * @throws CheckpointException naming each damaged file
   */
  public static void verify(Path directory) {
    verify(Location.of(directory));
  }

  /** As {@link #verify(Path)}, in a folder or an object store. */
  public static void verify(Location directory) {
    String path = open(directory);
    Operation.run(operation -> NativeCheckpoints.verify(path, -1));
  }

  /** As {@link #verify(Path)}, for the given generation. */
  public static void verify(Path directory, long generation) {
    verify(Location.of(directory), generation);
  }

  /** As {@link #verify(Path, long)}, in a folder or an object store. */
  public static void verify(Location directory, long generation) {
    String path = open(directory);
    long number = Errors.atLeast(1, "a generation", generation);
    Operation.run(operation -> NativeCheckpoints.verify(path, number));
  }

  private static String open(Location directory) {
    NativeLibrary.load();
    return directory.text;
  }
}
