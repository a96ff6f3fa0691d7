package io.ctxpool;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;
import java.util.stream.Stream;

/**
 * Takes the calls of a {@link Recording}, checks them, and runs none.
 *
 * @see GpuRuntime#record
 */
public final class Recorder {
  private final Device device;
  private final long handle;
  private final List<DeviceBuffer> buffers = Collections.synchronizedList(new ArrayList<>());
  private final Target target;

  private Recorder(Device device) {
    this.device = device;
    this.handle = NativeRecording.begin(device.runtime.handle, device.index());
    this.target = new Target(device.runtime.calls, 0, handle, device, buffers);
  }

  static Recording record(Device device, Consumer<Recorder> calls) {
    Objects.requireNonNull(calls, "calls");
    Recorder recorder = new Recorder(device);
    try {
      calls.accept(recorder);
    } catch (Throwable failure) {
      NativeRecording.forget(recorder.finish());
      throw failure;
    }
    return new Recording(device, recorder.finish(), recorder.buffers);
  }

  private long finish() {
    Stream<DeviceBuffer> used =
        List.copyOf(buffers).stream().flatMap(it -> Stream.of(it, it.whole()));
    return NativeRecording.finish(handle, used.mapToLong(it -> it.handle).toArray());
  }

  /** Products and vector operations, but not those that give a number. */
  public Blas blas() {
    return new Blas(target);
  }

  /** Records a kernel's launch. */
  public void launch(Launch launch) {
    buffers.addAll(launch.buffers);
    launch.runOn(target);
  }

  /** Records a {@linkplain Context#copy copy} within the device. */
  public void copy(DeviceBuffer from, DeviceBuffer to) {
    target
        .using(from, to)
        .run(caller -> NativeRecording.copy(caller, handle, from.handle, to.handle));
  }

  /** Records a fill with zeros. */
  public void zero(DeviceBuffer buffer) {
    target.using(buffer).run(caller -> NativeRecording.zero(caller, handle, buffer.handle));
  }

  /**
   * A buffer for the recorded calls alone. Each run has its own, which starts with whatever its
   * memory held. It need not be closed.
   */
  public DeviceBuffer temporary(DType dtype, long... shape) {
    long[] own = shape.clone();
    int code = dtype.code();
    long made = target.calls().get(caller -> NativeRecording.temporary(caller, handle, code, own));
    return DeviceBuffer.standIn(device, made, dtype, own);
  }
}
