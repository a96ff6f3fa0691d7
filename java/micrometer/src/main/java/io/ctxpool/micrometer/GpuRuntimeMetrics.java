package io.ctxpool.micrometer;

import static io.micrometer.core.instrument.binder.BaseUnits.BYTES;

import io.ctxpool.Device;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Residency;
import io.micrometer.core.instrument.MeterRegistry;
import io.micrometer.core.instrument.Tag;
import io.micrometer.core.instrument.Tags;
import io.micrometer.core.instrument.binder.MeterBinder;
import java.time.Duration;
import java.time.Instant;
import java.util.Locale;
import java.util.Objects;

/**
 * A runtime's figures, as the meters {@code ctxpool.memory.*}, {@code ctxpool.scopes.*} and {@code
 * ctxpool.checkpoint.*}. Reading them opens no device, and neither waits for a suspension nor ends
 * it.
 */
public final class GpuRuntimeMetrics implements MeterBinder, AutoCloseable {
  private final GpuRuntime gpu;
  private final Tags tags;
  private final Meters meters = new Meters();

  /** With no further tags. */
  public GpuRuntimeMetrics(GpuRuntime gpu) {
    this(gpu, Tags.empty());
  }

  /** With further tags, for example to tell apart two runtimes. */
  public GpuRuntimeMetrics(GpuRuntime gpu, Iterable<Tag> tags) {
    this.gpu = Objects.requireNonNull(gpu, "gpu");
    this.tags = Tags.of(tags);
  }

  @Override
  public void bindTo(MeterRegistry registry) {
    gpu.devices().forEach(device -> bind(device, registry));
    bindResidency(registry);
    meters
        .in(registry, tags)
        .counter("memory.leaked", null, "Buffers that were never closed", gpu::leakedBuffers)
        .timer(
            "checkpoint.duration",
            "Committed checkpoints, from call to commit",
            () -> gpu.checkpointStats().committed(),
            () -> gpu.checkpointStats().elapsed())
        .timer(
            "checkpoint.stall",
            "Committed checkpoints, for as long as they held up work",
            () -> gpu.checkpointStats().committed(),
            () -> gpu.checkpointStats().stall())
        .counter(
            "checkpoint.written",
            BYTES,
            "Bytes written rather than linked",
            () -> gpu.checkpointStats().bytesWritten())
        .counter(
            "checkpoint.failures",
            null,
            "Checkpoints that failed",
            () -> gpu.checkpointStats().failed())
        .gauge("checkpoint.age", "seconds", "Time since the latest commit", this::age);
  }

  /** Removes the meters from every registry that this was bound to. The runtime stays open. */
  @Override
  public void close() {
    meters.removeAll();
  }

  private void bind(Device device, MeterRegistry registry) {
    meters
        .in(registry, tags.and("device", Integer.toString(device.index())))
        .gauge("memory.used", BYTES, "In live buffers", device::usedBytes)
        .gauge("memory.named", BYTES, "In named buffers", () -> device.memoryStats().namedBytes())
        .gauge(
            "memory.mapped",
            BYTES,
            "Taken from the driver",
            () -> device.memoryStats().mappedBytes())
        .gauge(
            "memory.limit",
            BYTES,
            "The most that buffers may take",
            () -> device.memoryStats().limitBytes())
        .gauge("memory.room", BYTES, "Left under the limit", () -> device.memoryStats().roomBytes())
        .gauge("memory.buffers", null, "Live buffers", () -> device.memoryStats().buffers());
  }

  private void bindResidency(MeterRegistry registry) {
    meters
        .in(registry, tags)
        .counter(
            "scopes.hits",
            null,
            "Leases that found their scope on the device",
            () -> gpu.residencyStats().hits())
        .timer(
            "scopes.wait",
            "Acquires and calls that waited for their scope",
            () -> gpu.residencyStats().misses(),
            () -> gpu.residencyStats().waitTime())
        .counter("scopes.wakes", null, "Moves on to a device", () -> gpu.residencyStats().wakes())
        .counter(
            "scopes.evictions", null, "Moves off a device", () -> gpu.residencyStats().evictions())
        .counter(
            "scopes.copied",
            BYTES,
            "Bytes that evictions copied",
            () -> gpu.residencyStats().copiedBytes());
    for (Residency place : Residency.values()) {
      meters
          .in(registry, tags.and("residency", place.name().toLowerCase(Locale.ROOT)))
          .gauge("scopes.open", null, "Evictable scopes", () -> gpu.residencyStats().scopes(place))
          .gauge(
              "scopes.size", BYTES, "In evictable scopes", () -> gpu.residencyStats().bytes(place));
    }
  }

  private double age() {
    return gpu.checkpointStats()
        .lastCommit()
        .map(last -> Duration.between(last, Instant.now()).toNanos() / 1e9)
        .orElse(Double.NaN);
  }
}
