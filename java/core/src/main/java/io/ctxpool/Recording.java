package io.ctxpool;

import java.lang.ref.Reference;
import java.util.List;
import java.util.Map;

/**
 * Calls that any context of their device can {@linkplain Context#run(Recording) run} at once, from
 * any number of threads. It stays valid across restores, suspensions and evictions.
 *
 * <pre>{@code
 * Recording layer = gpu.record(0, r -> r.blas().gemm(x, w, y, relu));
 * ctx.run(layer, Map.of(x, myInput, y, myOutput));
 * }</pre>
 */
public final class Recording implements AutoCloseable {
  private static final Resource.Kind HANDLE = new Resource.Kind(NativeRecording::forget);

  private final Device device;
  private final long handle;
  private final Resource resource;

  /** Keeps them from being reclaimed. */
  private volatile List<DeviceBuffer> buffers;

  Recording(Device device, long handle, List<DeviceBuffer> buffers) {
    this.device = device;
    this.handle = handle;
    this.buffers = List.copyOf(buffers);
    this.resource = Resource.of(this, device.runtime, HANDLE, handle);
  }

  void runOn(Context ctx, Map<DeviceBuffer, DeviceBuffer> bindings) {
    Map<DeviceBuffer, DeviceBuffer> pairs = Map.copyOf(bindings);
    long[] handles = new long[2 * pairs.size()];
    int at = 0;
    for (Map.Entry<DeviceBuffer, DeviceBuffer> pair : pairs.entrySet()) {
      handles[at++] = pair.getKey().handle;
      handles[at++] = pair.getValue().handle;
    }
    try {
      ctx.calls()
          .run(caller -> NativeRecording.run(caller, ctx.pool.handle, ctx.token, handle, handles));
    } finally {
      Reference.reachabilityFence(pairs);
      Reference.reachabilityFence(buffers);
    }
  }

  /** Refuses further runs. Its buffers stay open, and runs that were enqueued still finish. */
  @Override
  public void close() {
    resource.close();
    buffers = List.of();
  }

  @Override
  public String toString() {
    return "Recording[device " + device.index() + "]";
  }
}
