package io.ctxpool;

import java.time.Duration;

/** The rarer choices for a suspension. */
public final class SuspendOptions {
  static final SuspendOptions DEFAULTS = builder().build();

  final long timeoutNanos;
  final boolean resumeOnDemand;

  private SuspendOptions(Builder builder) {
    timeoutNanos = builder.timeoutNanos;
    resumeOnDemand = builder.resumeOnDemand;
  }

  /** Starts from the defaults. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link SuspendOptions}. */
  public static final class Builder {
    private long timeoutNanos = -1;
    private boolean resumeOnDemand;

    private Builder() {}

    /**
     * Has the first caller who needs a device resume the runtime, rather than wait for someone else
     * to.
     */
    public Builder resumeOnDemand(boolean resumeOnDemand) {
      this.resumeOnDemand = resumeOnDemand;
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
    public SuspendOptions build() {
      return new SuspendOptions(this);
    }
  }
}
