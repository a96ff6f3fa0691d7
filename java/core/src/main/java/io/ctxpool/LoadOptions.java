package io.ctxpool;

import java.time.Duration;
import java.util.List;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/** Which of a model's tensors to load, and as what. */
public final class LoadOptions {
  static final LoadOptions DEFAULTS = builder().build();

  /** Empty for all of them. */
  final String[] tensors;

  /** In the order that the native library reads them. */
  final long[] numbers;

  final @Nullable ProgressListener progress;

  @SuppressWarnings("EnumOrdinal") // The native enum has the same order.
  private LoadOptions(Builder builder) {
    tensors = builder.tensors.toArray(String[]::new);
    numbers =
        new long[] {builder.timeoutNanos, builder.floats == null ? -1 : builder.floats.ordinal()};
    progress = builder.progress;
  }

  /** Starts from the defaults. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link LoadOptions}. */
  public static final class Builder {
    private List<String> tensors = List.of();
    private @Nullable DType floats;
    private long timeoutNanos = -1;
    private @Nullable ProgressListener progress;

    private Builder() {}

    /**
     * Loads only these: each a tensor's name, or the start of names followed by {@code *}. One that
     * matches nothing fails the load.
     */
    public Builder tensors(String... patterns) {
      if (patterns.length == 0) {
        throw new IllegalArgumentException("the list of tensors to load is empty");
      }
      this.tensors = List.of(patterns);
      return this;
    }

    /**
     * Converts every {@code F32}, {@code F16} and {@code BF16} tensor to this one of those types,
     * rounding to the nearest. A finite value that would become infinite fails the load.
     */
    public Builder floatsAs(DType dtype) {
      this.floats = Objects.requireNonNull(dtype, "dtype");
      return this;
    }

    /** Who to tell of the bytes moved, counted after any conversion. */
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
    public LoadOptions build() {
      return new LoadOptions(this);
    }
  }
}
