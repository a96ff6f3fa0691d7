package io.ctxpool;

import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.OptionalLong;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.LongConsumer;

/**
 * Lends one scope's memory on one device to a native library, through {@linkplain #functions C
 * functions}. The blocks count in the scope's size and against the limits. They have no names, so
 * they are in no checkpoint.
 *
 * <p>The library may allocate only inside {@link #load} and {@link #run}. Each takes a lease that
 * names the scope, and reserves the memory that it expects to need. An allocation that still runs
 * short evicts idle scopes, or is refused. The call is then made again once there is more room, so
 * one that fails must be safe to repeat.
 *
 * <p>The library is called on the allocator's own threads, as few as are ever inside at once, since
 * libraries keep device memory for each thread that they have seen.
 *
 * @see Scope#allocator
 */
public final class ScopeAllocator implements AutoCloseable {
  private static final int CLOSED = Integer.MIN_VALUE;

  /**
   * A call into the library. If it returns, the library's work on the device must have finished.
   *
   * @param <T> its result
   * @param <E> what the library throws
   */
  @FunctionalInterface
  public interface Call<T, E extends Exception> {
    /** Runs on one of the allocator's own threads, while the caller parks. */
    T call() throws E;
  }

  final Scope scope;
  final CountDownLatch released = new CountDownLatch(1);
  private final Device device;
  private final Runnable teardown;
  private final long handle;
  private final long id;
  private final LibraryThreads threads = new LibraryThreads();
  private final PeakEstimates peaks = new PeakEstimates();

  /** The loads and runs under way, and {@link #CLOSED}. */
  private final AtomicInteger users = new AtomicInteger();

  ScopeAllocator(Scope scope, int device, Runnable teardown) {
    this.scope = scope;
    this.device = scope.runtime().device(device);
    this.teardown = Objects.requireNonNull(teardown, "teardown");
    this.handle = NativeAllocator.open(scope.scopeHandle, device);
    this.id = NativeAllocator.id(handle);
  }

  /**
   * The address of the functions to hand to the library, which are the same for every allocator.
   *
   * <pre>{@code
   * struct ctxpool_allocator_functions {
   *   void *(*allocate)(uint64_t id, size_t bytes);           // null if refused
   *   void *(*allocate_or_throw)(uint64_t id, size_t bytes);  // std::bad_alloc if refused
   *   void (*free)(uint64_t id, void *block);
   * };
   * }</pre>
   *
   * <p>Blocks are aligned to 256 bytes. One may be freed while the work on it is still queued.
   */
  public long functions() {
    return NativeAllocator.functions();
  }

  /** The first argument of each of the functions. */
  public long id() {
    return id;
  }

  /** The device whose memory it lends. */
  public Device device() {
    return device;
  }

  /**
   * On a partition of a GPU, a {@code CUstream} that the library must work on to keep to it. Ask
   * during a load; it lasts until this closes.
   */
  public OptionalLong partitionStream() {
    long stream = NativeAllocator.partitionStream(handle);
    return stream == 0 ? OptionalLong.empty() : OptionalLong.of(stream);
  }

  /**
   * Makes a call in which the library loads a model. What it leaves allocated is evicted and woken
   * with the scope.
   *
   * @param expectedBytes a guess at how much that is
   * @throws OutOfDeviceMemoryException as {@link #run}
   */
  public <T, E extends Exception> T load(ContextPool pool, long expectedBytes, Call<T, E> call)
      throws E {
    Errors.atLeast(0, "the expected size", expectedBytes);
    return use(pool, new Work(true, expectedBytes, List.of(), List.of(), peak -> {}), call);
  }

  /**
   * Makes a call in which the library runs a model, once the earlier work on the declared buffers
   * has finished. Its memory goes back to the device when it ends.
   *
   * @param size any measure of the work, such as the elements in its inputs. It reserves what runs
   *     of about that size have needed
   * @throws OutOfDeviceMemoryException if the call failed for a refused allocation, and waiting
   *     cannot help or has taken the pool's timeout
   */
  public <T, E extends Exception> T run(
      ContextPool pool,
      long size,
      List<DeviceBuffer> reads,
      List<DeviceBuffer> writes,
      Call<T, E> call)
      throws E {
    long expected = peaks.expected(Errors.atLeast(0, "the size of a run", size));
    LongConsumer record = peak -> peaks.record(size, peak);
    return use(
        pool, new Work(false, expected, List.copyOf(reads), List.copyOf(writes), record), call);
  }

  /**
   * Refuses new calls. Once those under way have ended, runs the teardown and frees the blocks that
   * are left. It does not wait for them, though the teardown waits for a suspended runtime to
   * resume. Closing again does nothing.
   */
  @Override
  public void close() {
    if (users.getAndUpdate(count -> count | CLOSED) == 0) {
      release();
    }
  }

  @Override
  public String toString() {
    return "the allocator of " + scope + " on device " + device.index();
  }

  private record Work(
      boolean loads,
      long expectedBytes,
      List<DeviceBuffer> reads,
      List<DeviceBuffer> writes,
      LongConsumer peak) {}

  // The call can throw no other checked exception, and its result is what it returned.
  @SuppressWarnings({"unchecked", "NullAway"})
  private <T, E extends Exception> T use(ContextPool pool, Work work, Call<T, E> call) throws E {
    pool.checkOwn(scope);
    Objects.requireNonNull(call, "call");
    if (users.getAndUpdate(count -> count < 0 ? count : count + 1) < 0) {
      throw new IllegalStateException(this + " is closed");
    }
    try {
      LibraryCall<T> last = retryWhileRefused(pool, work, call::call);
      if (last.failure instanceof Error error) {
        throw error;
      } else if (last.failure != null) {
        throw (E) last.failure;
      }
      return last.result;
    } finally {
      if (users.decrementAndGet() == CLOSED) {
        release();
      }
    }
  }

  /**
   * Repeats the call for as long as it is refused memory and more may be had. Each try has a lease
   * of its own, so two calls that are short of memory never wait for what the other holds.
   */
  private <T> LibraryCall<T> retryWhileRefused(ContextPool pool, Work work, Callable<T> call) {
    long deadline = System.nanoTime() + pool.timeoutNanos;
    long reserve = Math.min(work.expectedBytes, NativeAllocator.mostForARun(handle));
    RuntimeException refusal = null;
    for (int step = 0; step != MemoryPressure.GIVE_UP; ) {
      long progress = MemoryPressure.progress();
      LibraryCall<T> attempt = new LibraryCall<>(call, device.index());
      try (Lease lease = pool.acquire(leaseOptions(work, reserve, deadline))) {
        long peak = enter(lease, work, attempt);
        if (attempt.failure == null) {
          work.peak.accept(peak);
        }
      } catch (PoolTimeoutException timeout) {
        if (refusal == null) {
          throw timeout;
        }
        refusal.addSuppressed(timeout);
        break;
      }
      refusal = attempt.refusal;
      if (refusal == null) {
        return attempt;
      }
      if (!(refusal instanceof OutOfDeviceMemoryException shortage) || shortage.device < 0) {
        break;
      }
      long needed = attempt.neededBytes;
      if (needed <= attempt.awaitableBytes && System.nanoTime() - deadline < 0) {
        // The call stopped before its peak, so reserve up to half as much again as it had reached.
        long least = Math.min(Math.max(needed, reserve), attempt.awaitableBytes);
        reserve = least + Math.min(least, attempt.awaitableBytes - least) / 2;
      } else {
        reserve = 0;
        step =
            pool.runtime.hooks.pressure.step(
                device.index(), shortage.bytes, step, progress, /* willWait= */ false);
      }
    }
    throw Objects.requireNonNull(refusal);
  }

  private AcquireOptions leaseOptions(Work work, long reserve, long deadline) {
    boolean writesElsewhere =
        work.writes.stream()
            .map(DeviceBuffer::name)
            .anyMatch(name -> name != null && !name.startsWith(scope.prefix));
    return AcquireOptions.builder()
        .device(device.index())
        .scopes(writesElsewhere ? new Scope[] {scope, scope.runtime()} : new Scope[] {scope})
        .reserveBytes(reserve)
        .timeout(Duration.ofNanos(Math.max(0, deadline - System.nanoTime())))
        .build();
  }

  /** Returns the call's peak. */
  private long enter(Lease lease, Work work, LibraryCall<?> attempt) {
    long loadBytes = work.loads ? work.expectedBytes : -1;
    return lease
        .calls()
        .get(
            caller ->
                threads.call(
                    () ->
                        NativeAllocator.run(
                            caller,
                            lease.pool.handle,
                            lease.token,
                            handle,
                            loadBytes,
                            Interop.handles(work.reads),
                            Interop.handles(work.writes),
                            attempt)));
  }

  private void release() {
    Callable<Boolean> code =
        () -> {
          teardown.run();
          return true;
        };
    LibraryCall<Boolean> call = new LibraryCall<>(code, device.index());
    // A close on an interrupted thread must still free everything.
    boolean interrupted = Thread.interrupted();
    try {
      device.runtime.calls.run(caller -> NativeAllocator.tearDown(caller, handle, call));
    } catch (GpuException | IllegalStateException unreachable) {
      // The device has failed or closed, so the blocks cannot be woken. A teardown may read them
      // only on the host back end, so on a GPU it is still safe to run.
      if (device.backend() == Backend.CUDA) {
        var unused = call.enter();
      } else {
        call.failure = unreachable;
      }
    } finally {
      NativeAllocator.forget(handle);
      device.runtime.allocators.remove(this);
      threads.stop();
      released.countDown();
      if (interrupted) {
        Thread.currentThread().interrupt();
      }
    }
    if (call.failure != null) {
      Events.LOG.log(
          System.Logger.Level.WARNING, this + " closed without its teardown", call.failure);
    }
  }
}
