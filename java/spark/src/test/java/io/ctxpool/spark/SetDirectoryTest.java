package io.ctxpool.spark;

import static io.ctxpool.Failures.assertFails;
import static org.junit.jupiter.api.Assertions.assertEquals;

import io.ctxpool.CheckpointException;
import io.ctxpool.spark.SetRecord.Part;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.stream.Stream;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The records of sets, under stragglers and damage. */
class SetDirectoryTest {
  @TempDir Path folder;
  private SetDirectory sets;

  @BeforeEach
  void open() {
    sets = new SetDirectory(folder);
  }

  private static SetRecord set(long number, long generation) {
    return new SetRecord(number, List.of(new Part(generation, 0), new Part(generation + 1, 3)));
  }

  static List<String> names(Path folder) throws IOException {
    try (Stream<Path> files = Files.list(folder)) {
      return files.map(file -> file.getFileName().toString()).sorted().toList();
    }
  }

  @Test
  void everyTaskOfAnAttemptCanCommitASetButAnotherAttemptCannot() throws IOException {
    sets.commit(set(1, 1));
    sets.commit(set(1, 1));
    assertFails(CheckpointException.class, () -> sets.commit(set(1, 2)), "another attempt");
    assertFails(CheckpointException.class, () -> sets.checkNoneAfter(0), "another attempt");
    assertEquals(set(1, 1), sets.read(1));
    assertEquals(List.of("set-00000001"), names(folder));
  }

  @Test
  void aDraftDoesNotCountAndOnlyOlderRecordsAreDeleted() throws IOException {
    for (int number = 1; number <= 3; number++) {
      sets.commit(set(number, number));
    }
    for (String name :
        List.of("set-00000001.draft-ab", "set-00000001.txt", "set-00000004.draft-ab")) {
      Files.createFile(folder.resolve(name));
    }
    assertEquals(3, sets.newest());
    sets.releaseBefore(2, 0, 2);
    assertEquals(
        List.of("set-00000001.txt", "set-00000002", "set-00000003", "set-00000004.draft-ab"),
        names(folder));
  }

  @Test
  void everyFlippedBitAndEveryTruncationIsReportedWithTheWayOut() throws IOException {
    sets.commit(set(1, 1));
    sets.commit(set(2, 12));
    Path file = folder.resolve("set-00000002");
    byte[] whole = Files.readAllBytes(file);
    for (int bit = 0; bit < 8 * whole.length; bit++) {
      byte[] flipped = whole.clone();
      flipped[bit / 8] ^= (byte) (1 << (bit % 8));
      for (byte[] damaged : List.of(flipped, Arrays.copyOf(whole, bit / 8))) {
        Files.write(file, damaged);
        assertFails(CheckpointException.class, () -> sets.read(2), "damaged", "delete " + file);
      }
    }
  }

  @Test
  void aPathThatCannotServeIsRefused() throws IOException {
    assertFails(IllegalArgumentException.class, () -> new SetDirectory(Path.of("run")), "absolute");
    SetDirectory file = new SetDirectory(Files.createFile(folder.resolve("file")));
    assertFails(CheckpointException.class, file::newest, "NotDirectory");
  }
}
