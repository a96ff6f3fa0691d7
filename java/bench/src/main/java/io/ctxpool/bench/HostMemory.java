package io.ctxpool.bench;

import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/**
 * How far this process's resident memory rises above what it was when this was made. It samples,
 * since not every kernel lets the high-water mark be reset. A file on tmpfs counts only while it is
 * mapped.
 */
final class HostMemory implements AutoCloseable {
  private final long before = resident();
  private final AtomicLong peak = new AtomicLong(before);
  private volatile boolean closed;

  private HostMemory() {}

  static HostMemory watch() {
    HostMemory memory = new HostMemory();
    Thread sampler = new Thread(memory::sample);
    sampler.setDaemon(true);
    sampler.start();
    return memory;
  }

  static Row row(String name, double mebibytes) {
    Row row = Row.of(name, mebibytes, "MiB");
    return Bench.ON_GPU ? row : row.note("the host back end's buffers count too");
  }

  double peakExtraMib() {
    return (double) (peak.accumulateAndGet(resident(), Math::max) - before) / (1 << 20);
  }

  @Override
  public void close() {
    closed = true;
  }

  private void sample() {
    while (!closed) {
      peak.accumulateAndGet(resident(), Math::max);
      LockSupport.parkNanos(10_000_000);
    }
  }

  private static long resident() {
    return Machine.bytesField("/proc/self/status", "VmRSS");
  }
}
