package io.ctxpool;

/** Core's fault injection, for tests outside its package. */
public final class HeldCopies implements AutoCloseable {
  private final GpuRuntime gpu;

  /** Holds every copy that the runtime makes until this is closed. */
  public HeldCopies(GpuRuntime gpu) {
    this.gpu = gpu;
    Faults.hold(gpu.handle, "copy");
    Faults.hold(gpu.handle, "copy_many");
  }

  public static GpuRuntime open(GpuRuntime.Builder builder) {
    return builder.open(/* faulty= */ true);
  }

  @Override
  public void close() {
    Faults.heal(gpu.handle);
  }
}
