package io.ctxpool;

import java.lang.invoke.VarHandle;
import java.lang.ref.Reference;
import java.util.Objects;

/**
 * A context for one unit of work. It may be passed to another thread, and no checkpoint falls in
 * the middle of it. Nothing is undone if its work fails halfway: see {@link #step}.
 *
 * <p>One that is never closed comes back once it is unreachable, and is logged as a leak.
 */
public final class Lease extends Context implements AutoCloseable {
  private final Leases.Entry entry;

  /** Fenced rather than volatile, which would slow every close. */
  private boolean closed;

  Lease(ContextPool pool, long token, Owners.Owner owner) {
    super(pool, token);
    this.entry = pool.leases.track(this, token, owner);
  }

  /**
   * Work that changes what a checkpoint holds.
   *
   * @param <E> the checked exception that it may throw
   */
  @FunctionalInterface
  public interface Step<E extends Exception> {
    /** Does the work. */
    void run(Lease ctx) throws E;
  }

  /**
   * Runs {@code work} and closes the lease, by {@link #abort} if that throws.
   *
   * <pre>{@code
   * pool.acquire(model).step(ctx -> { ... });
   * }</pre>
   */
  public <E extends Exception> void step(Step<E> work) throws E {
    try (this) {
      Objects.requireNonNull(work, "work");
      boolean whole = false;
      try {
        work.run(this);
        whole = true;
      } finally {
        if (!whole) {
          abort();
        }
      }
    }
  }

  /**
   * An anonymous buffer that is closed with this lease, and holds whatever its memory held before.
   */
  public DeviceBuffer temporary(DType dtype, long... shape) {
    try {
      Device device = device();
      long[] own = shape.clone();
      long handle = device.uninitialized(dtype, own);
      entry.addTemporary(handle);
      if (isClosed()) {
        NativeBuffer.forget(handle, true);
        throw new IllegalStateException("this lease is closed; acquire another");
      }
      return DeviceBuffer.temporary(device, handle, dtype, own);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /**
   * Closes it after its work has failed halfway. The scopes that it named, or else the whole
   * runtime, are then {@linkplain Scope#isTorn torn}. Once it is closed, this does nothing.
   */
  public void abort() {
    NativePool.tear(pool.handle, token);
    close();
  }

  /** Whether {@link #close} has been called. */
  public boolean isClosed() {
    VarHandle.acquireFence();
    return closed;
  }

  /** Gives the context back, without waiting for the device. Closing again does nothing. */
  @Override
  public void close() {
    try {
      closed = true;
      VarHandle.releaseFence();
      entry.release();
    } finally {
      Reference.reachabilityFence(this);
    }
  }
}
