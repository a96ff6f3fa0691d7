package io.ctxpool.spark;

import io.ctxpool.CheckpointException;
import io.ctxpool.Checkpoints;
import io.ctxpool.Generation;
import io.ctxpool.Location;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.jspecify.annotations.Nullable;

/**
 * A stage's files: an ordinary checkpoint directory for each partition, and a record for each set.
 *
 * <p>Spark starts a retry without waiting for the failed attempt's tasks, and a machine that is cut
 * off never hears that it was killed. Three rules make such stragglers harmless.
 *
 * <ul>
 *   <li>A part is marked to keep from its commit, so nobody's retention takes it.
 *   <li>A record is never replaced. Of two attempts that reach the same number, the second fails.
 *   <li>A task releases only what is older than a set that it knows to be complete.
 * </ul>
 */
final class SetDirectory {
  /** A record, or with the suffix a draft of one. */
  private static final Pattern RECORD = Pattern.compile("set-([0-9]{8,18})(\\.draft-[0-9a-f-]+)?");

  private static final String MUST_SHARE = "Every executor must see the same directory";

  private final Records root;

  SetDirectory(Path root) {
    this.root = new FolderRecords(root);
  }

  SetDirectory(Location root) {
    String text = root.toString();
    this.root = text.startsWith("/") ? new FolderRecords(Path.of(text)) : new BucketRecords(root);
  }

  Location part(int partition) {
    return root.locate(partName(partition));
  }

  private static String partName(int partition) {
    return String.format(Locale.ROOT, "part-%05d", partition);
  }

  private static String recordName(long number) {
    return String.format(Locale.ROOT, "set-%08d", number);
  }

  private Location record(long number) {
    return root.locate(recordName(number));
  }

  /** The newest complete set, or 0. */
  long newest() {
    return records().stream()
        .filter(name -> name.group(2) == null)
        .mapToLong(name -> Long.parseLong(name.group(1)))
        .max()
        .orElse(0);
  }

  SetRecord read(long number) {
    Location file = record(number);
    try {
      Optional<String> text = root.read(recordName(number));
      if (text.isEmpty()) {
        throw failure("another task found " + file + ", but this one cannot. " + MUST_SHARE, null);
      }
      return SetRecord.parse(number, text.get());
    } catch (IOException e) {
      throw failure("cannot read " + file + ": " + e, e);
    } catch (IllegalArgumentException e) {
      throw failure(file + " is damaged: " + e.getMessage() + fallback(number), e);
    }
  }

  CheckpointException cannotRestore(long number, int partition, CheckpointException cause) {
    // Drops the advice to restore an older generation: all the parts must go back together.
    String why = String.valueOf(cause.getMessage()).replaceFirst("\\. To fall back on .*", "");
    return failure(
        "cannot restore partition "
            + partition
            + " of set "
            + number
            + ": "
            + why
            + fallback(number),
        cause);
  }

  private String fallback(long number) {
    return records().stream().anyMatch(name -> name.group().equals(recordName(number - 1)))
        ? ". To fall back on the set before it, delete " + record(number)
        : "";
  }

  void checkNoneAfter(long number) {
    long newest = newest();
    if (newest > number) {
      throw writtenByAnother(newest);
    }
  }

  void checkVisible(int partition, long generation) {
    if (!root.hasGeneration(partName(partition), generation)) {
      throw failure(
          "partition %d has committed, but %s has no generation %d. %s"
              .formatted(partition, part(partition), generation, MUST_SHARE),
          null);
    }
  }

  /**
   * Writes the set's record. Every task tries, so that no second barrier is needed to learn of it.
   */
  void commit(SetRecord set) {
    try {
      if (!root.create(recordName(set.number()), set.text()) && !read(set.number()).equals(set)) {
        throw writtenByAnother(set.number());
      }
    } catch (IOException e) {
      throw failure("cannot write " + record(set.number()) + ": " + e, e);
    }
  }

  /**
   * Deletes the records of the sets before {@code number}, which is complete, and takes the keep
   * mark off this partition's generations before {@code generation}.
   */
  void releaseBefore(long number, int partition, long generation) {
    try {
      for (Matcher name : records()) {
        if (Long.parseLong(name.group(1)) < number) {
          root.delete(name.group());
        }
      }
    } catch (IOException e) {
      throw failure("cannot delete an old set's record in " + root + ": " + e, e);
    }
    for (Generation old : Checkpoints.generations(part(partition))) {
      if (old.number() < generation && old.kept()) {
        Checkpoints.keep(part(partition), old.number(), false);
      }
    }
  }

  private List<Matcher> records() {
    try {
      return root.names().stream().map(RECORD::matcher).filter(Matcher::matches).toList();
    } catch (IOException e) {
      throw failure("cannot list " + root + ": " + e, e);
    }
  }

  private CheckpointException writtenByAnother(long number) {
    return failure(
        root
            + " has set "
            + number
            + " from another attempt or job. A retry resumes from it; give each job its own"
            + " directory",
        null);
  }

  private static CheckpointException failure(String message, @Nullable Exception cause) {
    CheckpointException failure = new CheckpointException(message);
    failure.initCause(cause);
    return failure;
  }

  @Override
  public String toString() {
    return root.toString();
  }
}
