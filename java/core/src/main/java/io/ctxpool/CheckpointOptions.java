package io.ctxpool;

import java.time.Duration;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/** The rarer choices for a checkpoint or an export. */
public final class CheckpointOptions {
  static final CheckpointOptions DEFAULTS = builder().build();

  /** In the order that the native library reads them. */
  final long[] numbers;

  final @Nullable ProgressListener progress;

  private CheckpointOptions(Builder builder) {
    numbers =
        new long[] {
          builder.timeoutNanos,
          builder.retain,
          builder.keep ? 1 : 0,
          builder.incremental ? 1 : 0,
          builder.compress ? 1 : 0,
          builder.overwrite ? 1 : 0,
          builder.ownerOnly,
          builder.deviceLimit,
          builder.pinnedLimit
        };
    progress = builder.progress;
  }

  /** Starts from the defaults. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link CheckpointOptions}. */
  public static final class Builder {
    private long timeoutNanos = -1;
    private long retain = -1;
    private boolean keep;
    private boolean incremental = true;
    private boolean compress;
    private boolean overwrite;
    private long ownerOnly = -1;
    private long deviceLimit = Long.MAX_VALUE;
    private long pinnedLimit = -1;
    private @Nullable ProgressListener progress;

    private Builder() {}

    /**
     * How many of the newest generations to leave, this one included. The default is 2, or for a
     * final checkpoint as many as the directory's last one left.
     */
    public Builder retain(int generations) {
      this.retain = Errors.atLeast(1, "the generations to retain", generations);
      return this;
    }

    /** Marks the new generation so that retention spares it. */
    public Builder keep(boolean keep) {
      this.keep = keep;
      return this;
    }

    /**
     * Whether unchanged shards are linked to the previous generation's, as by default, or written
     * afresh so that the new generation shares no bytes with older ones.
     */
    public Builder incremental(boolean incremental) {
      this.incremental = incremental;
      return this;
    }

    /**
     * Compresses the shards, with no loss. They are then no longer plain safetensors files, and the
     * generation is in format 2.
     */
    public Builder compress(boolean compress) {
      this.compress = compress;
      return this;
    }

    /**
     * Writes even if the directory's newest generation is one that this scope neither wrote nor
     * restored from.
     */
    public Builder overwrite(boolean overwrite) {
      this.overwrite = overwrite;
      return this;
    }

    /**
     * Whether only their owner can read the files, as by default, or whoever the umask allows. By
     * default an export that replaces a file keeps its permissions.
     */
    public Builder ownerOnly(boolean ownerOnly) {
      this.ownerOnly = ownerOnly ? 1 : 0;
      return this;
    }

    /** The most spare memory that the snapshot may borrow on each device. By default, all of it. */
    public Builder deviceSnapshotLimit(long bytes) {
      this.deviceLimit = Errors.atLeast(0, "a limit", bytes);
      return this;
    }

    /**
     * The most pinned host memory that the snapshot may use. By default what has been reserved, or
     * a quarter of the memory available.
     */
    public Builder pinnedSnapshotLimit(long bytes) {
      this.pinnedLimit = Errors.atLeast(0, "a limit", bytes);
      return this;
    }

    /** Who to tell of the bytes moved. */
    public Builder progress(ProgressListener listener) {
      this.progress = Objects.requireNonNull(listener, "listener");
      return this;
    }

    /**
     * How long to wait in all: for earlier operations, open leases and queued work. By default only
     * the wait for leases ends, after the {@code cutTimeout} setting.
     */
    public Builder timeout(Duration timeout) {
      this.timeoutNanos = Errors.nanos("a timeout", timeout);
      return this;
    }

    /** The options, which never change and can be used again. */
    public CheckpointOptions build() {
      return new CheckpointOptions(this);
    }
  }
}
