package io.ctxpool;

import java.lang.ref.Reference;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import org.jspecify.annotations.Nullable;

/**
 * A long native call, made on a worker while its caller parks. The caller wakes to run the
 * application's callbacks, so they find its locks and thread-locals as it left them.
 */
final class Operation {
  /**
   * An interrupt counts only after this long, so an operation that need not wait still succeeds.
   */
  private static final long GRACE_NANOS = TimeUnit.MILLISECONDS.toNanos(50);

  /** Set on the worker. */
  private static final ThreadLocal<Operation> CURRENT = new ThreadLocal<>();

  /**
   * The id of the thread that asked, which the worker passes to native code in place of its own.
   */
  final long caller = Calls.caller();

  private final long startNanos = System.nanoTime();
  private final BlockingQueue<Runnable> callbacks = new LinkedBlockingQueue<>();
  private volatile boolean interrupted;
  private volatile boolean ended;
  private volatile @Nullable Throwable failure;
  private volatile @Nullable Throwable callbackFailure;

  private Operation() {}

  /**
   * Makes a call that needs a cut: a moment with no open lease. A thread whose own lease or
   * callback would prevent that is refused. What {@code call} captures stays reachable meanwhile.
   */
  static <T> T cut(GpuRuntime runtime, Function<Operation, T> call) {
    NativeRuntime.checkMayCut(Calls.caller(), runtime.handle);
    return get(call);
  }

  /** As {@link #cut}, for a call with no result. */
  static void runCut(GpuRuntime runtime, Consumer<Operation> call) {
    NativeRuntime.checkMayCut(Calls.caller(), runtime.handle);
    run(call);
  }

  static void run(Consumer<Operation> call) {
    Operation.<Boolean>get(
        operation -> {
          call.accept(operation);
          return true;
        });
  }

  @SuppressWarnings("NullAway") // Without a failure, the result is what the call returned.
  static <T> T get(Function<Operation, T> call) {
    Operation operation = new Operation();
    AtomicReference<T> result = new AtomicReference<>();
    Daemons.execute(() -> operation.work(call, result));
    while (!operation.ended) {
      try {
        Runnable callback = operation.callbacks.poll(Events.RECHECK_NANOS, TimeUnit.NANOSECONDS);
        if (callback != null) {
          callback.run();
        }
      } catch (InterruptedException e) {
        operation.interrupted = true;
      }
    }
    if (operation.interrupted) {
      Thread.currentThread().interrupt();
    }
    if (operation.failure instanceof Error error) {
      throw error;
    } else if (operation.failure instanceof RuntimeException failure) {
      throw operation.explain(failure);
    }
    return result.get();
  }

  /** It allocates nothing before it has ended, since the failure may be an OutOfMemoryError. */
  private <T> void work(Function<Operation, T> call, AtomicReference<T> result) {
    try {
      CURRENT.set(this);
      result.set(call.apply(this));
    } catch (RuntimeException | Error e) {
      failure = e;
    } finally {
      ended = true;
      CURRENT.remove();
      callbacks.add(() -> {}); // Wakes the caller.
      Reference.reachabilityFence(call);
    }
  }

  /** The worker's failure, as the caller's own. */
  private RuntimeException explain(RuntimeException failure) {
    if (failure instanceof CancellationException && interrupted) {
      return Errors.interrupted("the cut; nothing has changed");
    }
    if (failure instanceof GpuException && callbackFailure != null && failure.getCause() == null) {
      failure.initCause(callbackFailure);
    }
    failure.setStackTrace(new Throwable().getStackTrace());
    return failure;
  }

  /** Called from native code while it waits. Anything but null ends the wait. */
  @Nullable Object givenUp() {
    return interrupted && System.nanoTime() - startNanos > GRACE_NANOS ? this : null;
  }

  /** The operation that this thread is the worker of, if any. */
  static @Nullable Operation current() {
    return CURRENT.get();
  }

  /** Has the caller run a callback, which must not throw, and waits for its answer. */
  byte[] onCaller(Supplier<byte[]> callback) {
    return CompletableFuture.supplyAsync(callback, callbacks::add).join();
  }

  /** Keeps what a callback threw, as the cause of the failure that follows. */
  void failedInCallback(Throwable failure) {
    callbackFailure = failure;
  }
}
