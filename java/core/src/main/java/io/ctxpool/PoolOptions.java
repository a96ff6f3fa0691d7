package io.ctxpool;

import java.time.Duration;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * How to make a {@link ContextPool}. The default is a limited pool of 32 that grows by 16 up to 96.
 */
public final class PoolOptions {
  final @Nullable String name;
  final int maxSize;
  final Affinity affinity;
  private final boolean basic;
  private final int size;
  private final int growth;
  private final long timeoutNanos;
  private final long idleTimeoutNanos;
  private final StreamPriority priority;
  private final long overtakingNanos;
  private final long ageingNanos;

  private PoolOptions(Builder builder) {
    name = builder.name;
    basic = builder.basic;
    size = builder.size;
    maxSize = builder.maxSize;
    growth = builder.growth != null ? builder.growth : basic ? 1 : 16;
    timeoutNanos = builder.timeoutNanos;
    idleTimeoutNanos = builder.idleTimeoutNanos;
    affinity = builder.affinity;
    priority = builder.priority;
    overtakingNanos = builder.overtakingNanos;
    ageingNanos = builder.ageingNanos;
  }

  /** Starts from the defaults. */
  public static Builder builder() {
    return new Builder();
  }

  long create(long runtime, String name) {
    boolean high = priority == StreamPriority.HIGH;
    return NativePool.create(
        runtime,
        name,
        basic,
        size,
        maxSize,
        growth,
        timeoutNanos,
        idleTimeoutNanos,
        affinity.code,
        high,
        overtakingNanos,
        ageingNanos);
  }

  /** Sizes are checked when the pool is made. */
  public static final class Builder {
    private @Nullable String name;
    private boolean basic;
    private int size = 32;
    private int maxSize = 96;
    private @Nullable Integer growth;
    private long timeoutNanos = -1;
    private long idleTimeoutNanos = -1;
    private Affinity affinity = Affinity.roundRobin();
    private StreamPriority priority = StreamPriority.NORMAL;
    private long overtakingNanos;
    private long ageingNanos = -1;

    private Builder() {}

    /** Exclusive contexts: {@code size} on each device, growing up to {@code maxSize}. */
    public Builder limited(int size, int maxSize) {
      this.basic = false;
      this.size = size;
      this.maxSize = maxSize;
      return this;
    }

    /** A context for each owner, made on demand. Past the cap owners share, and never wait. */
    public Builder basic(int maxContextsPerDevice) {
      this.basic = true;
      this.size = 0;
      this.maxSize = maxContextsPerDevice;
      return this;
    }

    /** What messages and JMX call the pool. */
    public Builder name(String name) {
      this.name = Objects.requireNonNull(name, "name");
      return this;
    }

    /** How many contexts are added at a time. */
    public Builder growth(int growth) {
      this.growth = growth;
      return this;
    }

    /** How long an acquire waits. The default is the {@code acquireTimeout} setting, or 30 s. */
    public Builder timeout(Duration timeout) {
      this.timeoutNanos = Errors.nanos("a timeout", timeout);
      return this;
    }

    /**
     * How long a context may be idle before its streams and scratch are freed, and the pool shrinks
     * back towards its size. The default is the {@code idleTimeout} setting, or 10 minutes.
     */
    public Builder idleTimeout(Duration idleTimeout) {
      this.idleTimeoutNanos = Errors.nanos("an idle timeout", idleTimeout);
      return this;
    }

    /** Which device an owner gets when it names none. The default is round robin. */
    public Builder affinity(Affinity affinity) {
      this.affinity = Objects.requireNonNull(affinity, "affinity");
      return this;
    }

    /** The priority of the contexts' streams. */
    public Builder priority(StreamPriority priority) {
      this.priority = Objects.requireNonNull(priority, "priority");
      return this;
    }

    /**
     * Lets a running thread take its last context again, ahead of the waiters, until the first of
     * them has been first for this long. A long queue divides it. A millisecond suits. With zero,
     * the default, order is strict.
     */
    public Builder overtaking(Duration limit) {
      this.overtakingNanos = Errors.nanos("the limit on overtaking", limit);
      return this;
    }

    /**
     * How much waiting one level of {@linkplain AcquireOptions.Builder#priority priority} is worth:
     * a second by default, an hour at most.
     */
    public Builder ageing(Duration ageing) {
      this.ageingNanos = Errors.nanos("the ageing", ageing);
      return this;
    }

    /** The options, which never change. */
    public PoolOptions build() {
      return new PoolOptions(this);
    }
  }
}
