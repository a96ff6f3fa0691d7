package io.ctxpool;

import java.nio.file.Path;
import java.time.Duration;

/** A checkpoint that is durable. */
public final class CheckpointResult {
  private final long generation;
  private final long buffers;
  private final long bytes;
  private final long bytesWritten;
  private final SnapshotTier tier;
  private final Duration stall;
  private final Duration elapsed;
  private final Path path;

  CheckpointResult(String[] fields) {
    generation = Long.parseLong(fields[0]);
    buffers = Long.parseLong(fields[1]);
    bytes = Long.parseLong(fields[2]);
    bytesWritten = Long.parseLong(fields[3]);
    tier =
        switch (fields[4]) {
          case "0" -> SnapshotTier.DEVICE;
          case "1" -> SnapshotTier.PINNED;
          default -> SnapshotTier.WRITE_THROUGH;
        };
    stall = Duration.ofNanos(Long.parseLong(fields[5]));
    elapsed = Duration.ofNanos(Long.parseLong(fields[6]));
    path = Path.of(fields[7]);
  }

  /** The new generation's number. */
  public long generation() {
    return generation;
  }

  /** How many buffers it holds. */
  public long buffers() {
    return buffers;
  }

  /** The bytes in those buffers. */
  public long bytes() {
    return bytes;
  }

  /** How many of those bytes were written, rather than linked, counted after any compression. */
  public long bytesWritten() {
    return bytesWritten;
  }

  /** The slowest tier that any of the snapshot needed. */
  public SnapshotTier tier() {
    return tier;
  }

  /** From asking for the cut until work went on. */
  public Duration stall() {
    return stall;
  }

  /** From the call until the commit. */
  public Duration elapsed() {
    return elapsed;
  }

  /**
   * The new generation's own directory. In an object store it has none, and this is only a label.
   */
  public Path path() {
    return path;
  }

  @Override
  public String toString() {
    return "generation=%d, buffers=%d, bytes=%d, bytesWritten=%d, tier=%s, stall=%s, elapsed=%s"
        .formatted(generation, buffers, bytes, bytesWritten, tier, stall, elapsed);
  }
}
