package io.ctxpool;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.stream.LongStream;
import org.jspecify.annotations.Nullable;

/** The rarer choices for a restore. */
public final class RestoreOptions {
  static final RestoreOptions DEFAULTS = builder().build();

  /** In the order that the native library reads them. */
  final long[] numbers;

  final @Nullable ProgressListener progress;

  private RestoreOptions(Builder builder) {
    numbers =
        LongStream.concat(
                LongStream.of(builder.timeoutNanos, builder.generation, builder.stagingLimit),
                builder.devices.stream().mapToLong(Long::longValue))
            .toArray();
    progress = builder.progress;
  }

  /** Starts from the defaults. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link RestoreOptions}. */
  public static final class Builder {
    private long timeoutNanos = -1;
    private long generation = -1;
    private long stagingLimit = -1;
    private final List<Long> devices = new ArrayList<>();
    private @Nullable ProgressListener progress;

    private Builder() {}

    /** Restores this generation rather than the newest. */
    public Builder generation(long number) {
      this.generation = Errors.atLeast(1, "a generation", number);
      return this;
    }

    /**
     * Makes the buffers that were saved from device {@code saved} on {@code device}. Those that
     * exist stay put.
     */
    public Builder mapDevice(int saved, int device) {
      devices.addAll(
          List.of(Errors.atLeast(0, "a device", saved), Errors.atLeast(0, "a device", device)));
      return this;
    }

    /**
     * The most spare memory to borrow on each device while the data is verified. What does not fit
     * is read twice. By default, all that is spare.
     */
    public Builder stagingLimit(long bytes) {
      this.stagingLimit = Errors.atLeast(0, "a limit", bytes);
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
    public RestoreOptions build() {
      return new RestoreOptions(this);
    }
  }
}
