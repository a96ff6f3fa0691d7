package io.ctxpool;

import java.lang.ref.Reference;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.function.LongFunction;
import org.jspecify.annotations.Nullable;

/**
 * The named buffers of one model, tenant or partition, checkpointed, restored, evicted and closed
 * together.
 *
 * <p>A scope is a name prefix: {@code gpu.scope("a").buffer("w")} is {@code gpu.buffer("a/w")}. The
 * runtime is the root, and covers them all.
 */
public sealed class Scope implements AutoCloseable permits GpuRuntime {
  private static final Resource.Kind HANDLE = new Resource.Kind(NativeRuntime::forgetScope);

  final long scopeHandle;

  /** Null in the root, which is its own runtime. */
  private final @Nullable GpuRuntime runtime;

  /** Empty for the root. Otherwise it ends in a slash. */
  final String prefix;

  Scope(@Nullable GpuRuntime runtime, long scopeHandle, String prefix) {
    this.runtime = runtime;
    this.scopeHandle = scopeHandle;
    this.prefix = prefix;
  }

  GpuRuntime runtime() {
    return runtime != null ? runtime : (GpuRuntime) this;
  }

  /** The full name, such as {@code a/b}. Empty for the root. */
  public String name() {
    return prefix.isEmpty() ? "" : prefix.substring(0, prefix.length() - 1);
  }

  /** The scope of this name inside this one: the one that is open, or else a new, plain one. */
  public Scope scope(String name) {
    Objects.requireNonNull(name, "name");
    return inner(runtime().calls.get(caller -> NativeRuntime.scope(scopeHandle, name)), name);
  }

  /**
   * As {@link #scope(String)}, with options.
   *
   * <pre>{@code
   * Scope model = gpu.scope("bert", ScopeOptions.builder().evictable(true).build());
   * model.load(path, 0);
   * try (Lease ctx = pool.acquire(model)) { ... }
   * }</pre>
   *
   * @throws IllegalArgumentException if it is open with other options, or is to be evictable and
   *     has buffers already, or is inside or around another that is
   */
  public Scope scope(String name, ScopeOptions options) {
    Objects.requireNonNull(name, "name");
    return inner(
        runtime()
            .calls
            .get(
                caller ->
                    NativeRuntime.scopeWith(
                        scopeHandle, name, options.evictable, options.drainDevice)),
        name);
  }

  /**
   * The scopes inside this one that are open, at any depth, by their names in this scope, in order.
   */
  public Map<String, Scope> scopes() {
    Map<String, Scope> scopes = new LinkedHashMap<>();
    for (long handle : withHandle(NativeRuntime::scopes)) {
      String name = NativeRuntime.scopeName(handle).substring(prefix.length());
      scopes.put(name, inner(handle, name));
    }
    return Collections.unmodifiableMap(scopes);
  }

  /**
   * The bytes in the buffers and allocators of this scope and those inside it, wherever they are.
   */
  public long sizeBytes() {
    return withHandle(NativeRuntime::scopeBytes);
  }

  /**
   * Where its bytes are now. This, and the methods that move a scope, act on the evictable scope
   * that this one is or is in, or else on all of those inside it. Of several, this gives the
   * farthest from the device.
   */
  public Residency residency() {
    return Residency.of(withHandle(NativeResidency::residency));
  }

  /** Its hits, moves and waits. The runtime's include those of scopes that have closed. */
  public ResidencyStats residencyStats() {
    return new ResidencyStats(withHandle(NativeResidency::stats));
  }

  /**
   * Starts bringing it to the device, evicting others if need be. It may leave again as any other.
   * The future need not be kept, and cancelling it stops nothing.
   */
  public CompletableFuture<@Nullable Void> prefetch() {
    return move(NativeResidency::prefetch);
  }

  /**
   * Moves it off the device, once its open leases have closed. Its next use brings it back.
   *
   * @throws IllegalStateException if it is pinned, is not evictable, or is named by a lease of this
   *     thread
   * @throws PoolTimeoutException if its leases stay open for the {@code acquireTimeout} setting
   * @throws GpuException if neither the host nor the spill folder can take it. It then stays where
   *     it is
   */
  public void evict() {
    Errors.await(move(NativeResidency::evict), this + " to leave the device");
  }

  /**
   * Brings it to the device, and keeps it there until {@link #unpin}.
   *
   * @throws OutOfDeviceMemoryException if it does not fit beside what cannot leave
   */
  public void pin() {
    Errors.await(move(NativeResidency::pin), this + " to reach the device");
  }

  /** Lets it be evicted again, however often it was pinned. */
  public void unpin() {
    runtime().calls.run(caller -> NativeResidency.unpin(scopeHandle));
  }

  /**
   * A new named buffer of zeros, which belongs to this scope until either is closed.
   *
   * @throws IllegalArgumentException if the name is taken
   * @throws OutOfDeviceMemoryException if there is no room
   */
  public DeviceBuffer allocate(String name, int device, DType dtype, long... shape) {
    return named(name, device, dtype, shape, /* zeros= */ true, /* orGet= */ false);
  }

  /** A new named buffer that holds whatever its memory held before. */
  public DeviceBuffer allocateUninitialized(String name, int device, DType dtype, long... shape) {
    return named(name, device, dtype, shape, /* zeros= */ false, /* orGet= */ false);
  }

  /**
   * The buffer of this name, made of zeros if there is none. Racing callers get the same one.
   *
   * @throws IllegalArgumentException if it exists with another device, type or shape
   */
  public DeviceBuffer getOrAllocate(String name, int device, DType dtype, long... shape) {
    return named(name, device, dtype, shape, /* zeros= */ true, /* orGet= */ true);
  }

  /**
   * Lends this scope's memory on a device to a native library, until either is closed.
   *
   * @param teardown has the library let go of its blocks. It is run once, when the allocator, this
   *     scope or the runtime closes
   */
  public ScopeAllocator allocator(int device, Runnable teardown) {
    ScopeAllocator allocator = new ScopeAllocator(this, device, teardown);
    runtime().allocators.add(allocator);
    // If the scope closed meanwhile, it may not have seen this allocator.
    if (isClosed()) {
      allocator.close();
    }
    return allocator;
  }

  /**
   * The buffer of this name.
   *
   * @throws IllegalArgumentException if there is none
   */
  public DeviceBuffer buffer(String name) {
    Objects.requireNonNull(name, "name");
    return DeviceBuffer.named(
        runtime(), runtime().calls.get(caller -> NativeRuntime.buffer(scopeHandle, name)));
  }

  /** The buffers now in this scope and those inside it, by their names in this scope, in order. */
  public Map<String, DeviceBuffer> buffers() {
    return byLocalName(withHandle(NativeRuntime::buffers));
  }

  /**
   * Saves this scope's named buffers and registered state as a new generation of {@code directory},
   * and returns once that is durable. Other threads go on while the snapshot is copied, though a
   * write to a buffer waits for that buffer's copy.
   *
   * @throws CheckpointException if it fails, or if the directory's newest generation is one that
   *     this scope neither wrote nor restored from. Earlier generations are unharmed
   */
  public CheckpointResult checkpoint(Path directory) {
    return checkpoint(Location.of(directory));
  }

  /** As {@link #checkpoint(Path)}, in a folder or an object store. */
  public CheckpointResult checkpoint(Location directory) {
    return checkpoint(directory, CheckpointOptions.DEFAULTS);
  }

  /** As {@link #checkpoint(Path)}, with options. */
  public CheckpointResult checkpoint(Path directory, CheckpointOptions options) {
    return checkpoint(Location.of(directory), options);
  }

  /** As {@link #checkpoint(Path, CheckpointOptions)}, in a folder or an object store. */
  public CheckpointResult checkpoint(Location directory, CheckpointOptions options) {
    return storage().checkpoint(directory, options);
  }

  /**
   * As {@link #checkpoint(Path)}, but returns once its moment is fixed, after waiting for this
   * scope's previous checkpoint. The future completes when the data is durable; cancelling it stops
   * nothing. A JVM that exits waits for it, for most of the {@code cutTimeout} setting.
   */
  public CompletableFuture<CheckpointResult> checkpointAsync(Path directory) {
    return checkpointAsync(Location.of(directory));
  }

  /** As {@link #checkpointAsync(Path)}, in a folder or an object store. */
  public CompletableFuture<CheckpointResult> checkpointAsync(Location directory) {
    return checkpointAsync(directory, CheckpointOptions.DEFAULTS);
  }

  /** As {@link #checkpointAsync(Path)}, with options. */
  public CompletableFuture<CheckpointResult> checkpointAsync(
      Path directory, CheckpointOptions options) {
    return checkpointAsync(Location.of(directory), options);
  }

  /** As {@link #checkpointAsync(Path, CheckpointOptions)}, in a folder or an object store. */
  public CompletableFuture<CheckpointResult> checkpointAsync(
      Location directory, CheckpointOptions options) {
    return storage().checkpointAsync(directory, options);
  }

  /**
   * Takes a checkpoint {@code period} from now, and again that long after each one ends.
   *
   * @throws CheckpointException now, if the directory would be refused; so restore first
   */
  public PeriodicCheckpoints checkpointEvery(Path directory, Duration period) {
    return checkpointEvery(Location.of(directory), period);
  }

  /** As {@link #checkpointEvery(Path, Duration)}, in a folder or an object store. */
  public PeriodicCheckpoints checkpointEvery(Location directory, Duration period) {
    return checkpointEvery(directory, period, CheckpointOptions.DEFAULTS);
  }

  /** As {@link #checkpointEvery(Path, Duration)}, with options. */
  public PeriodicCheckpoints checkpointEvery(
      Path directory, Duration period, CheckpointOptions options) {
    return checkpointEvery(Location.of(directory), period, options);
  }

  /**
   * As {@link #checkpointEvery(Path, Duration, CheckpointOptions)}, in a folder or an object store.
   */
  public PeriodicCheckpoints checkpointEvery(
      Location directory, Duration period, CheckpointOptions options) {
    return storage().checkpointEvery(directory, period, options);
  }

  /**
   * Takes a final checkpoint if the JVM shuts down with this scope open, as on SIGTERM, giving up
   * after {@code limit}. No checkpoint of this scope follows it, and closing the scope, closing a
   * named buffer and unregistering state all wait for it.
   *
   * @return a handle that calls it off when closed. It need not be kept
   * @throws CheckpointException now, if the directory would be refused; so restore first
   */
  public ShutdownCheckpoint checkpointOnShutdown(Path directory, Duration limit) {
    return checkpointOnShutdown(Location.of(directory), limit);
  }

  /** As {@link #checkpointOnShutdown(Path, Duration)}, in a folder or an object store. */
  public ShutdownCheckpoint checkpointOnShutdown(Location directory, Duration limit) {
    return checkpointOnShutdown(directory, limit, CheckpointOptions.DEFAULTS);
  }

  /** As {@link #checkpointOnShutdown(Path, Duration)}, with options. */
  public ShutdownCheckpoint checkpointOnShutdown(
      Path directory, Duration limit, CheckpointOptions options) {
    return checkpointOnShutdown(Location.of(directory), limit, options);
  }

  /**
   * As {@link #checkpointOnShutdown(Path, Duration, CheckpointOptions)}, in a folder or an object
   * store.
   */
  public ShutdownCheckpoint checkpointOnShutdown(
      Location directory, Duration limit, CheckpointOptions options) {
    return storage().checkpointOnShutdown(directory, limit, options);
  }

  /**
   * Brings back the newest generation of {@code directory}. Missing buffers are made, those of the
   * same name are overwritten in place, and others are left alone.
   *
   * @throws CheckpointException if there is none, a file is damaged, or a buffer has another type
   *     or shape. Nothing changes until every byte has been verified
   */
  public RestoreResult restore(Path directory) {
    return restore(Location.of(directory));
  }

  /** As {@link #restore(Path)}, in a folder or an object store. */
  public RestoreResult restore(Location directory) {
    return restore(directory, RestoreOptions.DEFAULTS);
  }

  /** As {@link #restore(Path)}, with options. */
  public RestoreResult restore(Path directory, RestoreOptions options) {
    return restore(Location.of(directory), options);
  }

  /** As {@link #restore(Path, RestoreOptions)}, in a folder or an object store. */
  public RestoreResult restore(Location directory, RestoreOptions options) {
    return storage().restore(directory, options, /* required= */ true).orElseThrow();
  }

  /**
   * As {@link #restore(Path)}, but empty if nothing was ever committed there. Damage still throws.
   */
  public Optional<RestoreResult> restoreIfPresent(Path directory) {
    return restoreIfPresent(Location.of(directory));
  }

  /** As {@link #restoreIfPresent(Path)}, in a folder or an object store. */
  public Optional<RestoreResult> restoreIfPresent(Location directory) {
    return restoreIfPresent(directory, RestoreOptions.DEFAULTS);
  }

  /** As {@link #restoreIfPresent(Path)}, with options. */
  public Optional<RestoreResult> restoreIfPresent(Path directory, RestoreOptions options) {
    return restoreIfPresent(Location.of(directory), options);
  }

  /** As {@link #restoreIfPresent(Path, RestoreOptions)}, in a folder or an object store. */
  public Optional<RestoreResult> restoreIfPresent(Location directory, RestoreOptions options) {
    return storage().restore(directory, options, /* required= */ false);
  }

  /**
   * Whether its checkpoints and exports are refused, because a {@linkplain Lease#step step},
   * restore or load stopped halfway in it, or in a scope around or inside it. Restoring that scope
   * ends this, and so does {@link #markWhole}.
   */
  public boolean isTorn() {
    return withHandle(NativeCheckpoints::isTorn);
  }

  /**
   * Makes it {@linkplain #isTorn torn}, as a failed step does. This is for work that has no lease
   * to abort: a task calls it before it rethrows.
   */
  public void markTorn() {
    runtime().calls.run(caller -> NativeCheckpoints.markTorn(scopeHandle));
  }

  /**
   * Vouches for its state and that of the scopes inside it. They stay {@linkplain #isTorn torn} if
   * a scope around it is.
   */
  public void markWhole() {
    runtime().calls.run(caller -> NativeCheckpoints.markWhole(scopeHandle));
  }

  /**
   * Has {@code state} saved and restored with this scope. If a restore has already brought state of
   * this name, it is delivered before this returns.
   *
   * @throws IllegalArgumentException if the name is registered already
   */
  public void register(String name, Checkpointable state) {
    Objects.requireNonNull(name, "name");
    Callbacks callbacks = Callbacks.of(state);
    Operation.run(op -> NativeCheckpoints.register(op.caller, scopeHandle, name, callbacks));
  }

  /** Leaves the state of this name out of later checkpoints, and says whether there was any. */
  public boolean unregister(String name) {
    Objects.requireNonNull(name, "name");
    runtime().finals.beforeClose();
    return runtime().calls.get(caller -> NativeCheckpoints.unregister(scopeHandle, name) ? 1 : 0)
        != 0;
  }

  /**
   * Reads a safetensors file, or a sharded model by its index or its folder, into named buffers.
   * Missing buffers are made on {@code device}, and those of the same name are overwritten in
   * place. A model that is refused, as damaged or of other shapes, changes no buffer.
   *
   * @return the buffers, by their names in the files
   */
  public Map<String, DeviceBuffer> load(Path model, int device) {
    return load(Location.of(model), device);
  }

  /** As {@link #load(Path, int)}, in a folder or an object store. */
  public Map<String, DeviceBuffer> load(Location model, int device) {
    return load(model, device, LoadOptions.DEFAULTS);
  }

  /** As {@link #load(Path, int)}, with options. */
  public Map<String, DeviceBuffer> load(Path model, int device, LoadOptions options) {
    return load(Location.of(model), device, options);
  }

  /** As {@link #load(Path, int, LoadOptions)}, in a folder or an object store. */
  public Map<String, DeviceBuffer> load(Location model, int device, LoadOptions options) {
    return byLocalName(storage().load(model, device, options));
  }

  /**
   * Writes this scope's named buffers, each whole and all from one moment, as one safetensors file.
   */
  public void export(Path file) {
    export(Location.of(file));
  }

  /** As {@link #export(Path)}, in a folder or an object store. */
  public void export(Location file) {
    export(file, CheckpointOptions.DEFAULTS);
  }

  /** As {@link #export(Path)}, with options. Those about generations have no effect. */
  public void export(Path file, CheckpointOptions options) {
    export(Location.of(file), options);
  }

  /** As {@link #export(Path, CheckpointOptions)}, in a folder or an object store. */
  public void export(Location file, CheckpointOptions options) {
    storage().export(file, options);
  }

  /**
   * Closes this scope's buffers and allocators and the scopes inside it, and frees the name.
   * Closing again does nothing.
   *
   * <p>An evictable scope's buffers stay until the leases that name it, or are waiting to, have
   * closed. This does not wait for them.
   */
  @Override
  public void close() {
    runtime().finals.beforeClose();
    // Allocators close first, since a teardown may read blocks that only an open scope can wake.
    // If this scope has closed already, those under its name may belong to a newer one.
    if (!isClosed()) {
      runtime().allocators.under(prefix).forEach(ScopeAllocator::close);
    }
    runtime().calls.run(caller -> NativeRuntime.closeScope(scopeHandle));
    closeOrphanedAllocators();
  }

  void closeOrphanedAllocators() {
    for (ScopeAllocator allocator : runtime().allocators.under(prefix)) {
      if (allocator.scope.isClosed()) {
        allocator.close();
      }
    }
  }

  private boolean isClosed() {
    return withHandle(NativeRuntime::isScopeClosed);
  }

  @Override
  public String toString() {
    return "scope \"" + Errors.fitToLog(name()) + "\"";
  }

  /** The device for a lease that names it, or -1. */
  int home(boolean evictableOnly) {
    return withHandle(handle -> NativeResidency.home(handle, evictableOnly));
  }

  private Scope inner(long handle, String name) {
    Scope scope = new Scope(runtime(), handle, prefix + name + "/");
    Resource.of(scope, runtime(), HANDLE, handle);
    return scope;
  }

  private ScopeStorage storage() {
    return new ScopeStorage(this, runtime());
  }

  private <T> T withHandle(LongFunction<T> call) {
    try {
      return call.apply(scopeHandle);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  private interface Move {
    void start(long caller, long scope, long future);
  }

  private CompletableFuture<@Nullable Void> move(Move move) {
    return Events.future(
        future -> runtime().calls.run(caller -> move.start(caller, scopeHandle, future)));
  }

  /** Takes over the handles of named buffers of this scope. */
  Map<String, DeviceBuffer> byLocalName(long[] handles) {
    Map<String, DeviceBuffer> buffers = new LinkedHashMap<>();
    for (long handle : handles) {
      DeviceBuffer buffer = DeviceBuffer.named(runtime(), handle);
      buffers.put(Objects.requireNonNull(buffer.name()).substring(prefix.length()), buffer);
    }
    return Collections.unmodifiableMap(buffers);
  }

  private DeviceBuffer named(
      String name, int device, DType dtype, long[] shape, boolean zeros, boolean orGet) {
    Objects.requireNonNull(name, "name");
    Objects.requireNonNull(shape, "shape");
    int code = dtype.code();
    long handle =
        runtime()
            .calls
            .get(
                caller ->
                    NativeRuntime.allocate(
                        caller, scopeHandle, name, device, code, shape, zeros, orGet));
    return DeviceBuffer.named(runtime(), handle);
  }
}
