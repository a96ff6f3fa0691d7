package io.ctxpool;

import java.lang.invoke.MethodHandles;
import java.lang.invoke.VarHandle;
import java.lang.ref.PhantomReference;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import java.util.function.LongConsumer;
import java.util.function.Predicate;
import org.jspecify.annotations.Nullable;

/**
 * A native handle, given up exactly once: by a close, by its runtime's close, or when its Java
 * object has become unreachable.
 *
 * <p>This is a {@link java.lang.ref.Cleaner} whose list is striped, since every allocation joins
 * it, and can be searched, so that a thread short of memory need not wait for the reference queue.
 */
final class Resource extends PhantomReference<Object> implements Daemons.Reclaimable {
  /** How one kind of handle is given up. */
  record Kind(LongConsumer close, LongConsumer lose) {
    /** A handle that only refers to something. */
    Kind(LongConsumer forget) {
      this(forget, forget);
    }
  }

  /** Keeps neighbouring stripes out of one cache line, wherever the collector moves them. */
  @SuppressWarnings("unused")
  private static class Padding {
    private int afterHeader;
    private long p0, p1, p2, p3, p4, p5, p6, p7, p8, p9, p10, p11, p12, p13;
  }

  /** Nearly always one thread's. Its lock takes one atomic operation, where a monitor takes two. */
  private static final class Stripe extends Padding {
    private static final VarHandle LOCKED = lockedField();

    @Nullable Resource first;
    int holdingMemory;

    @SuppressWarnings("unused") // Reached through LOCKED.
    private boolean locked;

    private static VarHandle lockedField() {
      try {
        return MethodHandles.lookup().findVarHandle(Stripe.class, "locked", boolean.class);
      } catch (ReflectiveOperationException e) {
        throw new LinkageError("the lock has no field", e);
      }
    }

    void lock() {
      for (int tries = 0; !LOCKED.compareAndSet(this, false, true); tries++) {
        if (tries < 100) {
          Thread.onSpinWait();
        } else {
          LockSupport.parkNanos(20_000);
        }
      }
    }

    void unlock() {
      LOCKED.setRelease(this, false);
    }
  }

  private static final Stripe[] STRIPES = new Stripe[64];

  static {
    Arrays.setAll(STRIPES, index -> new Stripe());
  }

  private final Stripe stripe = STRIPES[(int) (Calls.caller() & (STRIPES.length - 1))];
  private final @Nullable GpuRuntime runtime;
  private final Kind kind;
  private final long handle;

  /** The memory that leaks if this is lost, or -1. */
  private final long bytes;

  private final @Nullable Throwable origin;
  private @Nullable Resource previous;
  private @Nullable Resource next;
  private boolean listed = true;

  private Resource(
      Object object, @Nullable GpuRuntime runtime, Kind kind, long handle, long bytes) {
    super(object, Daemons.UNREACHABLE);
    this.runtime = runtime;
    this.kind = kind;
    this.handle = handle;
    this.bytes = bytes;
    this.origin = bytes >= 0 && runtime != null ? runtime.leaks.origin("allocated here") : null;
  }

  /** Tracks a handle that owns no memory. With no runtime, only unreachability gives it up. */
  static Resource of(Object object, @Nullable GpuRuntime runtime, Kind kind, long handle) {
    return new Resource(object, runtime, kind, handle, -1).list();
  }

  /** Tracks a handle whose loss is a leak of {@code bytes}. */
  static Resource owning(Object object, GpuRuntime runtime, Kind kind, long handle, long bytes) {
    return new Resource(object, runtime, kind, handle, bytes).list();
  }

  private Resource list() {
    stripe.lock();
    try {
      next = stripe.first;
      if (next != null) {
        next.previous = this;
      }
      stripe.first = this;
      stripe.holdingMemory += bytes >= 0 ? 1 : 0;
    } finally {
      stripe.unlock();
    }
    return this;
  }

  private boolean unlist() {
    stripe.lock();
    try {
      if (!listed) {
        return false;
      }
      listed = false;
      if (next != null) {
        next.previous = previous;
      }
      if (previous != null) {
        previous.next = next;
      } else {
        stripe.first = next;
      }
      previous = null;
      next = null;
      stripe.holdingMemory -= bytes >= 0 ? 1 : 0;
      return true;
    } finally {
      stripe.unlock();
    }
  }

  void close() {
    if (unlist()) {
      kind.close.accept(handle);
    }
  }

  @Override
  public void reclaim() {
    if (unlist()) {
      kind.lose.accept(handle);
      if (bytes >= 0 && runtime != null) {
        MemoryPressure.reclaimedMemory();
        runtime.leaks.buffer(bytes, origin);
      }
    }
  }

  /** Whether a collection could free any memory. */
  static boolean anyHoldsMemory() {
    for (Stripe stripe : STRIPES) {
      stripe.lock();
      try {
        if (stripe.holdingMemory > 0) {
          return true;
        }
      } finally {
        stripe.unlock();
      }
    }
    return false;
  }

  static void reclaimUnreachable() {
    find(resource -> resource.refersTo(null)).forEach(Resource::reclaim);
  }

  static void closeAll(GpuRuntime runtime) {
    find(resource -> runtime.equals(resource.runtime)).forEach(Resource::close);
  }

  private static List<Resource> find(Predicate<Resource> wanted) {
    List<Resource> found = new ArrayList<>();
    for (Stripe stripe : STRIPES) {
      stripe.lock();
      try {
        for (Resource resource = stripe.first; resource != null; resource = resource.next) {
          if (wanted.test(resource)) {
            found.add(resource);
          }
        }
      } finally {
        stripe.unlock();
      }
    }
    return found;
  }
}
