package io.ctxpool;

import java.lang.ref.Reference;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Collectors;
import jdk.jfr.Category;
import jdk.jfr.Description;
import jdk.jfr.Event;
import jdk.jfr.Label;
import jdk.jfr.Name;
import jdk.jfr.Threshold;

/**
 * One request that may have to queue. The queue is the native library's; the waiting is done here.
 */
final class PoolWait {
  @Name("io.ctxpool.PoolWait")
  @Label("GPU Context Wait")
  @Description("An acquire that had to queue, for a context or for its scopes to wake")
  @Category("ctxpool")
  @Threshold("1 ms")
  static final class WaitEvent extends Event {
    @Label("Pool")
    String pool = "";

    @Label("Device")
    int device;

    @Label("Scopes")
    String scopes = "";

    @Label("Acquired")
    boolean acquired;
  }

  final Owners.Owner owner;
  private final ContextPool pool;
  private final AcquireOptions options;
  private final int device;
  private final long timeoutNanos;
  private final WaitEvent event = new WaitEvent();
  private long waiter;
  private long ticket;

  PoolWait(ContextPool pool, Owners.Owner owner, int device, AcquireOptions options) {
    this.pool = pool;
    this.owner = owner;
    this.device = device;
    this.options = options;
    this.timeoutNanos = options.timeoutNanos < 0 ? pool.timeoutNanos : options.timeoutNanos;
  }

  /** A token if there is no need to wait, or else 0. */
  long attempt() {
    return begin(NativePool.TRY);
  }

  /** Parks until there is a token. */
  long await(int how) {
    Thread thread = Thread.currentThread();
    long deadline = System.nanoTime() + timeoutNanos;
    long token = 0;
    start(() -> LockSupport.unpark(thread));
    try {
      token = begin(how);
      while (token == 0) {
        long left = deadline - System.nanoTime();
        if (thread.isInterrupted()) {
          NativePool.cancel(pool.handle, ticket);
          throw Errors.interrupted("a context of " + pool.dumpBriefly());
        }
        LockSupport.parkNanos(pool, Math.min(left, Events.RECHECK_NANOS));
        token =
            left > 0
                ? NativePool.poll(pool.handle, ticket)
                : NativePool.giveUp(pool.handle, ticket);
      }
      return token;
    } finally {
      end(token != 0);
    }
  }

  /** Joins the queue. Completing the future in any other way, such as by cancelling, leaves it. */
  @SuppressWarnings("FutureReturnValueIgnored") // The stage cannot fail.
  CompletableFuture<Lease> future() {
    CompletableFuture<Lease> future = new CompletableFuture<>();
    CompletableFuture<Long> queued = new CompletableFuture<>();
    start(() -> queued.thenAccept(place -> Daemons.complete(future, () -> collect(place, future))));
    try {
      long token = begin(NativePool.ASYNC);
      if (token != 0) {
        future.complete(new Lease(pool, token, owner));
      }
    } catch (GpuException e) {
      future.completeExceptionally(e);
    } catch (RuntimeException e) {
      end(false);
      throw e;
    }
    future.whenComplete(
        (lease, failure) -> {
          if (ticket != 0) {
            NativePool.cancel(pool.handle, ticket);
          }
          end(lease != null);
        });
    queued.complete(ticket);
    return future;
  }

  private void collect(long place, CompletableFuture<Lease> future) {
    Lease lease = new Lease(pool, NativePool.giveUp(pool.handle, place), owner);
    if (!future.complete(lease)) {
      lease.close();
    }
  }

  private long begin(int how) {
    List<Scope> scopes = options.scopes;
    scopes.forEach(pool::checkOwn);
    pool.reapBeforeGrowing();
    try {
      long answer =
          NativePool.begin(
              Calls.caller(),
              pool.handle,
              owner.id(),
              device,
              how,
              scopes.isEmpty()
                  ? null
                  : scopes.stream().mapToLong(scope -> scope.scopeHandle).toArray(),
              options.reserveBytes,
              options.priority,
              timeoutNanos,
              waiter);
      ticket = Math.max(-answer, 0);
      return Math.max(answer, 0);
    } finally {
      Reference.reachabilityFence(scopes);
    }
  }

  private void start(Runnable wake) {
    event.begin();
    waiter = Events.addWaiter(wake);
    pool.waits.add(this);
  }

  private void end(boolean acquired) {
    pool.waits.remove(this);
    Events.removeWaiter(waiter);
    event.end();
    if (ticket != 0 && event.shouldCommit()) {
      event.scopes = options.scopes.stream().map(Scope::name).collect(Collectors.joining(","));
      event.pool = pool.name;
      event.device = device;
      event.acquired = acquired;
      event.commit();
    }
  }
}
