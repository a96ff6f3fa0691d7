package io.ctxpool;

import io.ctxpool.Owners.Owner;
import java.lang.ref.Reference;
import java.time.Duration;
import java.util.Optional;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.BiConsumer;
import java.util.function.Consumer;
import java.util.stream.Collectors;
import org.jspecify.annotations.Nullable;

/**
 * A pool of contexts on all of a runtime's devices.
 *
 * <p>{@link #acquire()} lends a context for one unit of work. {@link #current()} binds one to the
 * thread, for code that has no place to close anything. An owner, by default the thread, that
 * already holds a context on the device gets the same one again without waiting.
 *
 * <p>Waiters are served in order, unless an acquire has a priority or the pool allows overtaking. A
 * wait parks the thread, and ends in {@link PoolTimeoutException} at its timeout or in {@link
 * GpuException} if the thread is interrupted.
 */
public final class ContextPool implements AutoCloseable {
  private static final AcquireOptions DEFAULTS = AcquireOptions.builder().build();

  final GpuRuntime runtime;
  final String name;
  final long handle;
  final long timeoutNanos;
  final Leases leases;
  final Set<PoolWait> waits = ConcurrentHashMap.newKeySet();

  private final int devices;
  private final PoolOptions options;
  private final Bindings bindings;

  /** The device that a thread gets when it names none, once that is settled. */
  private final ThreadLocal<Integer> threadsHome = new ThreadLocal<>();

  private volatile boolean closed;

  /** Set when the pool is closed and its last lease has ended. */
  private volatile @Nullable PoolStats finalStats;

  ContextPool(GpuRuntime runtime, PoolOptions options, String name) {
    this.runtime = runtime;
    this.options = options;
    this.name = name;
    this.devices = runtime.devices().size();
    this.handle = options.create(runtime.handle, name);
    this.timeoutNanos = NativePool.timeoutNanos(handle);
    this.leases = new Leases(this, devices * options.maxSize);
    this.bindings = new Bindings(this, devices);
  }

  /** A lease on this thread's device, waiting up to the pool's timeout. */
  public Lease acquire() {
    return acquire(threadsDevice());
  }

  /** A lease on a device, waiting up to the pool's timeout. */
  public Lease acquire(int device) {
    Lease lease = quick(device);
    return lease != null ? lease : await(Owner.of(Thread.currentThread()), device, DEFAULTS);
  }

  /** A lease on a device, waiting up to {@code timeout}. */
  public Lease acquire(int device, Duration timeout) {
    return acquire(AcquireOptions.builder().device(device).timeout(timeout).build());
  }

  /**
   * A lease that {@linkplain AcquireOptions.Builder#scope names} a scope, on the device that has
   * its buffers. An evictable scope is woken if need be, and stays there until the lease closes.
   *
   * @throws OutOfDeviceMemoryException if it cannot fit, whatever else leaves
   */
  public Lease acquire(Scope scope) {
    int home = devices == 1 ? 0 : scope.home(/* evictableOnly= */ false);
    int device = home < 0 ? threadsDevice() : home;
    Lease lease = quick(device, scope);
    return lease != null
        ? lease
        : await(
            Owner.of(Thread.currentThread()),
            device,
            AcquireOptions.builder().scope(scope).build());
  }

  /** A lease with an owner, device, timeout, reservation or scope of its own. */
  public Lease acquire(AcquireOptions options) {
    Lease lease = quick(options);
    if (lease != null) {
      return lease;
    }
    Owner owner = enter(options);
    try {
      return await(owner, deviceFor(owner, options), options);
    } catch (RuntimeException e) {
      runtime.owners.leave(owner);
      throw e;
    }
  }

  /** A lease on this thread's device, if one can be had without waiting or jumping the queue. */
  public Optional<Lease> tryAcquire() {
    return tryAcquire(DEFAULTS);
  }

  /** A lease, if one can be had without waiting or jumping the queue. The timeout is ignored. */
  public Optional<Lease> tryAcquire(AcquireOptions options) {
    Lease lease = quick(options);
    if (lease != null) {
      return Optional.of(lease);
    }
    Owner owner = enter(options);
    long token = 0;
    try {
      token = new PoolWait(this, owner, deviceFor(owner, options), options).attempt();
      return token == 0 ? Optional.empty() : Optional.of(new Lease(this, token, owner));
    } finally {
      if (token == 0) {
        runtime.owners.leave(owner);
      }
    }
  }

  /**
   * Joins the queue as a fresh owner. Cancelling the future leaves the queue, and loses nothing.
   */
  public CompletableFuture<Lease> acquireAsync() {
    return acquireAsync(DEFAULTS);
  }

  /** {@link #acquireAsync()} with options, which cannot name an owner. */
  public CompletableFuture<Lease> acquireAsync(AcquireOptions options) {
    if (options.owner != null) {
      throw new IllegalArgumentException(
          "acquireAsync always makes a fresh owner, so it cannot take " + options.owner);
    }
    Owner owner = Owners.fresh();
    return new PoolWait(this, owner, deviceFor(owner, options), options).future();
  }

  /**
   * The context bound to this thread on its device. It stays bound until the thread dies or calls
   * {@link #releaseCurrent()}. A checkpoint can come between any two calls on it.
   */
  public Context current() {
    Context context = bindings.preferred();
    if (context == null) {
      context = current(threadsDevice());
      bindings.prefer(context);
    }
    return context;
  }

  /** The context bound to this thread on a device. */
  public Context current(int device) {
    Context context = bindings.on(runtime.device(device).index());
    if (context == null) {
      PoolWait wait = new PoolWait(this, Owner.of(Thread.currentThread()), device, DEFAULTS);
      context = new Context(this, wait.await(NativePool.BOUND));
      bindings.bind(context);
      if (closed) {
        bindings.clear();
      }
    }
    return context;
  }

  /** Gives back the contexts bound to this thread, if there are any. */
  public void releaseCurrent() {
    bindings.releaseMine();
  }

  /** Makes {@code device} the one that this thread gets when it names none. */
  public void pin(int device) {
    threadsHome.set(runtime.device(device).index());
    bindings.prefer(null);
  }

  /** The pool's name, as in messages and JMX. */
  public String name() {
    return name;
  }

  /** The figures, over all devices. */
  public PoolStats stats() {
    reapDeadThreads();
    try {
      return new PoolStats(NativePool.stats(handle));
    } catch (IllegalStateException forgotten) {
      PoolStats last = finalStats;
      if (last == null) {
        throw forgotten;
      }
      return last;
    }
  }

  /** The figures, then each holder and waiter with its time, for people to read. */
  public String dump() {
    reapDeadThreads();
    try {
      return NativePool.dump(handle);
    } catch (IllegalStateException forgotten) {
      return this + " is closed\n";
    }
  }

  /** Wakes the waiters with an exception and ends the bindings. Open leases work until closed. */
  @Override
  public void close() {
    synchronized (bindings) {
      if (closed) {
        return;
      }
      NativePool.close(handle);
      closed = true;
    }
    bindings.clear();
    runtime.beans.remove(this);
    forgetIfFinished();
  }

  @Override
  public String toString() {
    return "pool \"" + Errors.fitToLog(name) + "\"";
  }

  private @Nullable Lease quick(AcquireOptions options) {
    if (!options.isPlain()) {
      return null;
    }
    Integer chosen = chosenDevice(options);
    int device = chosen != null ? chosen : threadsDevice();
    return options.scopes.isEmpty() ? quick(device) : quick(device, options.scopes.get(0));
  }

  private @Nullable Lease quick(int device, Scope scope) {
    checkOwn(scope);
    Owner owner = Owner.of(Thread.currentThread());
    try {
      long token = NativePool.quickIn(handle, owner.id(), device, scope.scopeHandle);
      return token == 0 ? null : new Lease(this, token, owner);
    } finally {
      Reference.reachabilityFence(scope);
    }
  }

  private @Nullable Lease quick(int device) {
    Owner owner = Owner.of(Thread.currentThread());
    long token = NativePool.quick(handle, owner.id(), device);
    return token == 0 ? null : new Lease(this, token, owner);
  }

  private Lease await(Owner owner, int device, AcquireOptions options) {
    return new Lease(
        this, new PoolWait(this, owner, device, options).await(NativePool.LEASE), owner);
  }

  private Owner enter(AcquireOptions options) {
    if (options.freshOwner) {
      return Owners.fresh();
    }
    return runtime.owners.enter(options.owner == null ? Thread.currentThread() : options.owner);
  }

  private int deviceFor(Owner owner, AcquireOptions options) {
    Integer chosen = chosenDevice(options);
    if (chosen != null) {
      return chosen;
    }
    return owner.id() == Calls.caller()
        ? threadsDevice()
        : NativePool.chooseDevice(handle, owner.id());
  }

  /** The device that was asked for, or else that of an evictable scope that was named. */
  private @Nullable Integer chosenDevice(AcquireOptions options) {
    if (options.device != null || devices == 1) {
      return options.device;
    }
    for (Scope scope : options.scopes) {
      checkOwn(scope);
      int home = scope.home(/* evictableOnly= */ true);
      if (home >= 0) {
        return home;
      }
    }
    return null;
  }

  void checkOwn(Scope scope) {
    if (!scope.runtime().equals(runtime)) {
      throw new IllegalArgumentException(scope + " belongs to another runtime");
    }
  }

  private int threadsDevice() {
    if (devices == 1) {
      return 0;
    }
    Integer device = threadsHome.get();
    if (device == null) {
      device = NativePool.chooseDevice(handle, Calls.caller());
      if (!options.affinity.equals(Affinity.leastLoaded())) {
        threadsHome.set(device);
      }
    }
    return device;
  }

  Device deviceOf(long token) {
    return runtime.device(NativePool.slot(token) / options.maxSize);
  }

  /** Ends a lease or binding. Returns false if it had ended already. */
  boolean release(long token) {
    long waiter = NativePool.release(handle, token);
    if (waiter > 0) {
      Events.wake(waiter);
    }
    return waiter >= 0;
  }

  void reapDeadThreads() {
    bindings.reapDeadThreads();
  }

  void reapBeforeGrowing() {
    // Only a basic pool past its cap has more, and there a search for each newcomer would add up.
    if (bindings.size() <= devices * options.maxSize) {
      reapDeadThreads();
    }
  }

  /** The first lines of {@link #dump}. */
  String dumpBriefly() {
    return dump().lines().limit(9).map(String::strip).collect(Collectors.joining("; "));
  }

  void nameOwners(BiConsumer<Long, String> name) {
    Consumer<Owner> visit = owner -> name.accept(owner.id(), owner.label());
    leases.forEachOwner(visit);
    bindings.forEachOwner(visit);
    waits.forEach(wait -> visit.accept(wait.owner));
  }

  void forgetIfFinished() {
    if (closed) {
      forget(false);
    }
  }

  /** Frees the native pool, once no lease needs it or {@code regardless}. */
  void forget(boolean regardless) {
    synchronized (bindings) {
      if (finalStats != null) {
        return;
      }
      PoolStats stats = new PoolStats(NativePool.stats(handle));
      if (regardless || stats.active() == 0) {
        finalStats = stats;
        NativePool.forget(handle);
        runtime.hooks.pools.remove(this);
      }
    }
  }
}
