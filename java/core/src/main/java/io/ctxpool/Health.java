package io.ctxpool;

import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Optional;
import java.util.stream.Stream;

/** A runtime's state at one moment, and the NVIDIA software that its process can load. */
public final class Health {
  private final Backend backend;
  private final String version;
  private final String suspended;
  private final List<LibraryVersion> libraries;
  private final List<DeviceHealth> devices;
  private final List<String> checkpointProblems;

  Health(Backend backend, String[] fields) {
    Iterator<String> next = List.of(fields).iterator();
    this.backend = backend;
    this.version = next.next();
    this.suspended = next.next();
    this.libraries =
        Stream.generate(() -> new LibraryVersion(Integer.parseInt(next.next()), next.next()))
            .limit(6)
            .toList();
    this.checkpointProblems = next.next().lines().toList();
    List<DeviceHealth> found = new ArrayList<>();
    while (next.hasNext()) {
      found.add(new DeviceHealth(found.size(), DeviceState.valueOf(next.next()), next.next()));
    }
    this.devices = List.copyOf(found);
  }

  /** Whether no device is poisoned. A suspended runtime is healthy. */
  public boolean isHealthy() {
    return problem().isEmpty();
  }

  /** What poisoned the first device that is. */
  public Optional<String> problem() {
    return devices.stream().flatMap(device -> device.problem().stream()).findFirst();
  }

  /**
   * One line for each series of periodic or asynchronous checkpoints whose latest has failed, up to
   * 100. They leave it {@linkplain #isHealthy healthy}, since a restart would lose the only copy of
   * the state.
   */
  public List<String> checkpointProblems() {
    return checkpointProblems;
  }

  /** ctxpool's version. */
  public String version() {
    return version;
  }

  /** The back end in use. */
  public Backend backend() {
    return backend;
  }

  /** How far the runtime is suspended, if it is. */
  public Optional<SuspendLevel> suspended() {
    return ifAny(suspended).map(SuspendLevel::valueOf);
  }

  /** How many devices are selected. */
  public int deviceCount() {
    return devices.size();
  }

  /** The selected devices. */
  public List<DeviceHealth> devices() {
    return devices;
  }

  /** The newest CUDA that the driver serves, from {@code cuDriverGetVersion}. */
  public LibraryVersion driver() {
    return libraries.get(0);
  }

  /** The CUDA runtime. */
  public LibraryVersion cudaRuntime() {
    return libraries.get(1);
  }

  /** cuBLAS. */
  public LibraryVersion cublas() {
    return libraries.get(2);
  }

  /** cuSOLVER. */
  public LibraryVersion cusolver() {
    return libraries.get(3);
  }

  /** cuDNN. */
  public LibraryVersion cudnn() {
    return libraries.get(4);
  }

  /** NCCL. */
  public LibraryVersion nccl() {
    return libraries.get(5);
  }

  @Override
  public String toString() {
    return "ctxpool %s on %s, %s, driver=%s, runtime=%s, cublas=%s, cusolver=%s, cudnn=%s, nccl=%s%s"
        .formatted(
            version,
            backend,
            devices,
            driver(),
            cudaRuntime(),
            cublas(),
            cusolver(),
            cudnn(),
            nccl(),
            checkpointProblems.isEmpty() ? "" : ", " + checkpointProblems);
  }

  private static Optional<String> ifAny(String text) {
    return text.isEmpty() ? Optional.empty() : Optional.of(text);
  }

  /** Whether a device can take work. */
  public enum DeviceState {
    /** Not used yet. It opens on first use. */
    UNOPENED,
    /** Open and working. */
    READY,
    /** Its callers wait until the runtime is resumed. */
    SUSPENDED,
    /** It has failed for as long as the process lives. */
    POISONED
  }

  /** One device's health. */
  public static final class DeviceHealth {
    private final int index;
    private final DeviceState state;
    private final String problem;

    private DeviceHealth(int index, DeviceState state, String problem) {
      this.index = index;
      this.state = state;
      this.problem = problem;
    }

    /** Its place among the runtime's devices. */
    public int index() {
      return index;
    }

    /** Whether it can take work. */
    public DeviceState state() {
      return state;
    }

    /** What poisoned it. */
    public Optional<String> problem() {
      return ifAny(problem);
    }

    @Override
    public String toString() {
      return problem().orElse("device " + index + " " + state);
    }
  }

  /** A library's version, or the reason why there is none. */
  public static final class LibraryVersion {
    private final int number;
    private final String reason;

    private LibraryVersion(int number, String reason) {
      this.number = number;
      this.reason = reason;
    }

    /** The number as the library encodes it, such as 13000 for CUDA 13.0. 0 if it is absent. */
    public int number() {
      return number;
    }

    /** Why the number is 0. */
    public Optional<String> reason() {
      return ifAny(reason);
    }

    @Override
    public String toString() {
      return reason.isEmpty() ? Integer.toString(number) : "0 (" + reason + ")";
    }
  }
}
