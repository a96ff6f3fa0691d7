package io.ctxpool;

import java.time.Duration;
import java.util.List;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/** The rarer choices for one acquire. */
public final class AcquireOptions {
  final @Nullable Integer device;
  final long timeoutNanos;
  final @Nullable Object owner;
  final boolean freshOwner;
  final long reserveBytes;
  final int priority;
  final List<Scope> scopes;

  private AcquireOptions(Builder builder) {
    device = builder.device;
    timeoutNanos = builder.timeoutNanos;
    owner = builder.owner;
    freshOwner = builder.freshOwner;
    reserveBytes = builder.reserveBytes;
    priority = builder.priority;
    scopes = builder.scopes;
  }

  /** Starts from the pool's defaults, with the thread as the owner. */
  public static Builder builder() {
    return new Builder();
  }

  /**
   * Whether this is the thread's ordinary lease, on whichever device, with whatever timeout and one
   * scope at most.
   */
  boolean isPlain() {
    return owner == null && !freshOwner && reserveBytes == 0 && priority == 0 && scopes.size() <= 1;
  }

  /** Builds {@link AcquireOptions}. */
  public static final class Builder {
    private @Nullable Integer device;
    private long timeoutNanos = -1;
    private @Nullable Object owner;
    private boolean freshOwner;
    private long reserveBytes;
    private int priority;
    private List<Scope> scopes = List.of();

    private Builder() {}

    /** The device, in place of the pool's affinity. */
    public Builder device(int device) {
      this.device = device;
      return this;
    }

    /** How long to wait, in place of the pool's timeout. */
    public Builder timeout(Duration timeout) {
      this.timeoutNanos = Errors.nanos("a timeout", timeout);
      return this;
    }

    /**
     * An owner other than the thread, such as a task's id. Equal keys are one owner, so all of a
     * task's threads share its context. The key is held while it has a lease, so it must not change
     * or refer to that lease.
     */
    public Builder owner(Object key) {
      this.owner = Objects.requireNonNull(key, "key");
      this.freshOwner = false;
      return this;
    }

    /** A new owner for each acquire, which gets another context than any the thread holds. */
    public Builder freshOwner() {
      this.owner = null;
      this.freshOwner = true;
      return this;
    }

    /**
     * Also waits until this many bytes of device memory fit beside other leases' reservations,
     * evicting scopes if need be. More than could ever fit fails at once with {@link
     * OutOfDeviceMemoryException}.
     */
    public Builder reserveBytes(long bytes) {
      this.reserveBytes = bytes;
      return this;
    }

    /**
     * Promises that the lease writes no named buffer outside {@code scope}, so that other scopes'
     * checkpoints neither wait for it nor hold it. A call that breaks the promise is refused.
     *
     * <p>An evictable scope is on its device for as long as the lease is open, and that device is
     * the default.
     */
    public Builder scope(Scope scope) {
      return scopes(Objects.requireNonNull(scope, "scope"));
    }

    /** As {@link #scope}, for several. The lease gets all of them or none. */
    public Builder scopes(Scope... scopes) {
      this.scopes = List.of(scopes);
      return this;
    }

    /**
     * From -8 to 8, and 0 by default. It queues as if it had come one {@link
     * PoolOptions.Builder#ageing ageing} earlier for each level, so it passes those of lower
     * priority who have not waited that long.
     */
    public Builder priority(int priority) {
      this.priority = priority;
      return this;
    }

    /** The options, which never change and can be used again. */
    public AcquireOptions build() {
      return new AcquireOptions(this);
    }
  }
}
