package io.ctxpool;

import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import java.util.Properties;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.jspecify.annotations.Nullable;

/**
 * The devices, their memory and their pools. It is also the root {@link Scope}.
 *
 * <pre>{@code
 * try (GpuRuntime gpu = GpuRuntime.open();
 *     ContextPool pool = gpu.limitedPool(8, 8)) {
 *   DeviceBuffer w = gpu.device(0).allocate("weights", DType.F32, 1024, 1024);
 *   try (Lease ctx = pool.acquire()) {
 *     ctx.upload(w, values);
 *   }
 * }
 * }</pre>
 *
 * <p>Everything in this package is safe to use from any thread, virtual threads included.
 */
public final class GpuRuntime extends Scope {
  final long handle;
  final Hooks hooks;
  final Calls calls;
  final Leaks leaks;
  final Owners owners = new Owners();
  final Allocators allocators = new Allocators();
  final Beans beans;
  final FinalCheckpoints finals;

  /** The checkpoints whose futures may not have completed. A close returns after they have. */
  final Queue<CompletableFuture<CheckpointResult>> pendingCheckpoints =
      new ConcurrentLinkedQueue<>();

  private final Backend backend;
  private final List<Device> devices;
  private final AtomicInteger poolsMade = new AtomicInteger();
  private final ReentrantLock closing = new ReentrantLock();
  private final Object coordinatorLock = new Object();
  private @Nullable Coordinator coordinator;
  private volatile boolean closed;

  private GpuRuntime(long handle, Hooks hooks) {
    super(null, NativeRuntime.rootScope(handle), "");
    long[] facts = NativeRuntime.facts(handle);
    String[] names = NativeRuntime.deviceNames(handle);
    this.handle = handle;
    this.hooks = hooks;
    this.finals = new FinalCheckpoints(handle);
    this.calls = new Calls(handle, hooks.pressure);
    hooks.pressure.runtime = handle;
    this.backend = facts[0] != 0 ? Backend.CUDA : Backend.HOST;
    this.leaks = new Leaks(facts[1] != 0);
    this.beans = new Beans(facts[2] != 0);
    this.devices =
        IntStream.range(0, names.length)
            .mapToObj(
                index ->
                    new Device(
                        this,
                        index,
                        (int) facts[3 + 2 * index],
                        names[index],
                        facts[4 + 2 * index]))
            .toList();
  }

  /**
   * Opens a runtime with the settings in {@code ctxpool.*} system properties and {@code CTXPOOL_*}
   * variables. No device is opened until it is used.
   */
  public static GpuRuntime open() {
    return builder().open();
  }

  /** Settings that take precedence over properties and variables. */
  public static Builder builder() {
    return new Builder();
  }

  /** The back end in use: never {@link Backend#AUTO}. */
  public Backend backend() {
    return backend;
  }

  /** The selected devices. */
  public List<Device> devices() {
    return devices;
  }

  /** One of the selected devices, counting from 0. */
  public Device device(int index) {
    if (index < 0 || index >= devices.size()) {
      throw new IllegalArgumentException(
          "there is no device "
              + index
              + ": this runtime has devices 0 to "
              + (devices.size() - 1));
    }
    return devices.get(index);
  }

  /** A pool with a context for each owner. Past the cap owners share contexts, and never wait. */
  public ContextPool basicPool(int maxContextsPerDevice) {
    return pool(PoolOptions.builder().basic(maxContextsPerDevice).build());
  }

  /**
   * A pool of {@code size} exclusive contexts on each device, which grows up to {@code maxSize}.
   */
  public ContextPool limitedPool(int size, int maxSize) {
    return pool(PoolOptions.builder().limited(size, maxSize).build());
  }

  /** A pool of either kind. */
  public ContextPool pool(PoolOptions options) {
    String name = options.name != null ? options.name : "pool-" + poolsMade.incrementAndGet();
    ContextPool pool = new ContextPool(this, options, name);
    hooks.pools.add(pool);
    beans.add(pool);
    if (closed) {
      pool.close();
    }
    return pool;
  }

  /**
   * Compiles the kernel {@code name} in {@code source}. Loading the same source again is harmless.
   *
   * @throws GpuException with the compiler's log, or because this is the host back end
   */
  public Kernel loadKernel(String name, KernelSource source) {
    calls.run(caller -> NativeCompute.loadKernel(caller, handle, name, source.ptx, source.text));
    return new Kernel(this, name);
  }

  /**
   * Records the calls that {@code calls} makes, for contexts of {@code device} to {@linkplain
   * Context#run(Recording) run}.
   */
  public Recording record(int device, Consumer<Recorder> calls) {
    return Recorder.record(device(device), calls);
  }

  /** A kernel that was loaded, or that a restore brought back. */
  public Kernel kernel(String name) {
    NativeCompute.checkKernel(handle, name);
    return new Kernel(this, name);
  }

  /** The runtime's one coordinator, which runs tasks and matrix products over all its devices. */
  public Coordinator coordinator() {
    synchronized (coordinatorLock) {
      if (closed) {
        throw new IllegalStateException("the runtime is closed");
      }
      if (coordinator == null) {
        coordinator = new Coordinator(this);
      }
      return coordinator;
    }
  }

  /**
   * Whether work on {@code from} can address this runtime's buffers on {@code to}. Changes nothing
   * and opens no device.
   */
  public PeerAccess peerAccess(int from, int to) {
    return askPeerAccess(from, to, /* ofContext= */ false);
  }

  /**
   * Whether some library has let the CUDA context of {@code from} reach what {@code cudaMalloc}
   * gives on {@code to}. That has no bearing on this runtime's buffers. Changes no access.
   */
  public PeerAccess contextPeerAccess(int from, int to) {
    return askPeerAccess(from, to, /* ofContext= */ true);
  }

  /**
   * Lets work on {@code from} address this runtime's buffers on {@code to}, present and future, but
   * not the reverse. Does nothing if it can already.
   *
   * @throws GpuException if the hardware has no path
   */
  public void enablePeerAccess(int from, int to) {
    calls.run(
        caller -> NativeCoordinator.setPeerAccess(caller, handle, from, to, /* enabled= */ true));
  }

  /** Withdraws that access, if there is any, once the work on {@code from} has finished. */
  public void disablePeerAccess(int from, int to) {
    calls.run(
        caller -> NativeCoordinator.setPeerAccess(caller, handle, from, to, /* enabled= */ false));
  }

  private PeerAccess askPeerAccess(int from, int to, boolean ofContext) {
    long code =
        calls.get(caller -> NativeCoordinator.peerAccess(caller, handle, from, to, ofContext));
    return code == 0
        ? PeerAccess.UNSUPPORTED
        : code == 1 ? PeerAccess.DISABLED : PeerAccess.ENABLED;
  }

  /**
   * Frees idle contexts' streams and scratch, and gives freed memory back to the driver.
   *
   * @return the bytes of device memory given back
   */
  public long trim() {
    return calls.get(caller -> NativeRuntime.trim(caller, handle));
  }

  /**
   * Waits for open leases, then gives up the devices' memory. Callers wait until {@link #resume},
   * after which every buffer, address, context and kernel is as it was. If it fails, work goes on.
   */
  public void suspend(SuspendLevel level) {
    suspend(level, SuspendOptions.DEFAULTS);
  }

  /** As {@link #suspend(SuspendLevel)}, with options. */
  public void suspend(SuspendLevel level, SuspendOptions options) {
    boolean full = Objects.requireNonNull(level, "level") == SuspendLevel.FULL;
    Operation.runCut(
        this,
        op ->
            NativeCheckpoints.suspend(
                op.caller, op, handle, full, options.timeoutNanos, options.resumeOnDemand));
  }

  /**
   * Ends a suspension, if there is one.
   *
   * @throws OutOfDeviceMemoryException if the memory has been taken meanwhile. The runtime stays
   *     suspended, and this can be tried again
   */
  public void resume() {
    Operation.runCut(this, op -> NativeCheckpoints.resume(op.caller, handle));
  }

  /** How far the runtime is suspended, if it is. Never waits. */
  public Optional<SuspendLevel> suspendLevel() {
    return switch (NativeCheckpoints.suspendLevel(handle)) {
      case 0 -> Optional.of(SuspendLevel.MEMORY);
      case 1 -> Optional.of(SuspendLevel.FULL);
      default -> Optional.empty();
    };
  }

  /**
   * Pins host memory now for later snapshots and suspensions, which otherwise pin it when they
   * first need it. Either way it is kept for the next time. 0 gives it up.
   */
  public void reservePinned(long bytes) {
    calls.run(caller -> NativeCheckpoints.reservePinned(caller, handle, bytes));
  }

  /**
   * The devices' states and the libraries' versions. Opens no device, and waits for no checkpoint
   * or suspension. The first call in a process loads the libraries to ask them, which can take a
   * second.
   */
  public Health health() {
    return new Health(backend, NativeControl.health(handle));
  }

  /**
   * Starts a gRPC server, through which the {@code ctxpool} command or any other client can check,
   * checkpoint, restore and suspend this runtime.
   *
   * @param address {@code unix:PATH}, which only this user can reach, or {@code 127.0.0.1:PORT},
   *     which every local user can. Port 0 takes a free one
   * @param root the folder that clients' checkpoint directories must lie under; made if missing
   * @throws GpuException if the address is taken
   */
  public ControlServer serve(String address, Path root) {
    return serve(address, Location.of(root));
  }

  /** As {@link #serve(String, Path)}, in a folder or an object store. */
  public ControlServer serve(String address, Location root) {
    Objects.requireNonNull(address, "address");
    return new ControlServer(NativeControl.serve(handle, address, root.text));
  }

  /** Totals of the checkpoints so far. Never waits. */
  public CheckpointStats checkpointStats() {
    return new CheckpointStats(NativeCheckpoints.stats(handle));
  }

  /** How many buffers the garbage collector has had to reclaim because they were never closed. */
  public long leakedBuffers() {
    return leaks.buffers();
  }

  /**
   * Waits for the calls in flight, wakes every waiter with an exception, and frees everything.
   * Closing again does nothing.
   */
  @Override
  public void close() {
    try {
      NativeRuntime.checkMayCut(Calls.caller(), handle);
    } catch (IllegalStateException e) {
      if (!closed) {
        throw e;
      }
    }
    finals.beforeClose();
    closing.lock();
    try {
      if (!closed) {
        resumeForTeardowns();
        // While suspended, a teardown would wait for the resume.
        if (suspendLevel().isEmpty()) {
          allocators.closeAll(hooks.pools);
        }
        closed = true;
        Daemons.runAndWait(() -> NativeRuntime.close(handle));
        pendingCheckpoints.forEach(durable -> durable.handle((saved, failure) -> true).join());
        closeOrphanedAllocators();
        forgetAll();
      }
    } finally {
      closing.unlock();
    }
  }

  /** On the host back end a library's teardown may read its memory, which a suspension unmaps. */
  private void resumeForTeardowns() {
    if (backend == Backend.HOST && suspendLevel().isPresent() && !allocators.under("").isEmpty()) {
      hooks.pools.forEach(ContextPool::close); // so that their waiters fail, and do not run
      try {
        resume();
      } catch (GpuException e) {
        Events.LOG.log(System.Logger.Level.WARNING, "cannot resume in order to close", e);
      }
    }
  }

  private void forgetAll() {
    synchronized (coordinatorLock) {
      if (coordinator != null) {
        coordinator.close();
      }
    }
    for (ContextPool pool : hooks.pools) {
      pool.close();
      pool.forget(/* regardless= */ true);
    }
    beans.clear();
    finals.removeHook();
    Resource.closeAll(this);
    NativeRuntime.forgetScope(scopeHandle);
    Daemons.unregister(hooks);
  }

  @Override
  public String toString() {
    return "GpuRuntime[" + backend + ", " + devices + "]";
  }

  /** Settings for a runtime. They are checked by {@link #open}, and never change after it. */
  public static final class Builder {
    private final List<String> chosen = new ArrayList<>();
    private @Nullable MemoryPressureListener listener;

    private Builder() {}

    /** Any setting, as it would be typed: {@code set("memoryLimit", "8g")}. */
    public Builder set(String key, String value) {
      chosen.addAll(List.of(key, value));
      return this;
    }

    /** The back end. The default is {@link Backend#AUTO}. */
    public Builder backend(Backend backend) {
      return set("backend", backend.name());
    }

    /** How many devices the host back end has. The default is one. */
    public Builder hostDevices(int count) {
      return set("hostDevices", Integer.toString(count));
    }

    /** The ordinals of the devices to use, in the order of their indices. The default is all. */
    public Builder devices(int... ordinals) {
      return set("devices", Arrays.toString(ordinals));
    }

    /** Splits each selected GPU into one device for each of these counts of multiprocessors. */
    public Builder partitions(int... computeUnits) {
      return set("partitions", Arrays.toString(computeUnits));
    }

    /** The most bytes that each device's buffers may take. The default is no limit. */
    public Builder memoryLimit(long bytesPerDevice) {
      return set("memoryLimit", Long.toString(bytesPerDevice));
    }

    /**
     * The most bytes that each device takes from the driver, gaps and workspaces included. The
     * default is no limit.
     */
    public Builder mappedLimit(long bytesPerDevice) {
      return set("mappedLimit", Long.toString(bytesPerDevice));
    }

    /**
     * The most host memory to pin, for evicted scopes and for everything else. The default is no
     * limit.
     */
    public Builder hostMemoryLimit(long bytes) {
      return set("hostMemoryLimit", Long.toString(bytes));
    }

    /**
     * The folder for the evicted scopes that host memory has no room for. It is made if it is
     * missing.
     */
    public Builder spillTo(Path folder) {
      String absolute = NativeCheckpoints.path(folder);
      // A relative path stays as it was typed, so that one which starts with ~ is refused.
      return set("spillTo", folder.isAbsolute() ? absolute : folder.toString());
    }

    /** Whether a leak's report shows the stack of its acquire or allocation, which slows both. */
    public Builder leakDetection(boolean enabled) {
      return set("leakDetection", Boolean.toString(enabled));
    }

    /**
     * Suspends after {@code idle} with no call and no open lease, and resumes for the next caller.
     */
    public Builder suspendWhenIdle(SuspendLevel level, Duration idle) {
      return set("suspendLevel", level.name())
          .set("suspendWhenIdle", Errors.nanos("the idle time", idle) + "ns");
    }

    /** Who to call as the last resort before an allocation fails. */
    public Builder onMemoryPressure(MemoryPressureListener listener) {
      this.listener = Objects.requireNonNull(listener, "listener");
      return this;
    }

    /**
     * Opens the runtime. No device is opened until it is used.
     *
     * @throws IllegalArgumentException naming a bad value or an unknown key
     */
    public GpuRuntime open() {
      return open(false);
    }

    /** With {@code faulty}, tests can make the back end fail, in a build that has that feature. */
    GpuRuntime open(boolean faulty) {
      NativeLibrary.load();
      Hooks hooks = new Hooks(new MemoryPressure(listener));
      Daemons.register(hooks);
      GpuRuntime runtime;
      try {
        runtime =
            new GpuRuntime(
                NativeRuntime.open(chosen.toArray(String[]::new), properties(), hooks, faulty),
                hooks);
      } catch (RuntimeException | Error e) {
        Daemons.unregister(hooks);
        throw e;
      }
      runtime.beans.add(runtime);
      return runtime;
    }

    private static String[] properties() {
      Properties all = System.getProperties();
      return all.stringPropertyNames().stream()
          .filter(key -> key.strip().matches("(?i)ctxpool[._-].*"))
          .sorted()
          .flatMap(key -> Stream.of(key, all.getProperty(key, "")))
          .toArray(String[]::new);
    }
  }
}
