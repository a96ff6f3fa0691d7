package io.ctxpool;

/** A device's memory at one moment. */
public final class MemoryStats {
  private final long[] figures;

  MemoryStats(long[] figures) {
    this.figures = figures;
  }

  /** Bytes in live buffers. */
  public long usedBytes() {
    return figures[0];
  }

  /** The part of {@link #usedBytes} that is in named buffers. */
  public long namedBytes() {
    return figures[1];
  }

  /** The number of live buffers. */
  public long buffers() {
    return figures[2];
  }

  /** Bytes taken from the driver: live buffers, workspaces, and freed memory kept for reuse. */
  public long mappedBytes() {
    return figures[3];
  }

  /** The most that buffers may take: the limit, or else the device's memory. */
  public long limitBytes() {
    return figures[4];
  }

  /**
   * What more buffers may take before anything has to leave: {@link #limitBytes}, less the live
   * buffers and what leases have reserved and not yet used.
   */
  public long roomBytes() {
    return figures[5];
  }

  /** How many buffers have ever been freed. */
  long frees() {
    return figures[6];
  }

  /** The host memory that the runtime has pinned. */
  long pinnedBytes() {
    return figures[7];
  }

  @Override
  public String toString() {
    return "usedBytes=%d, namedBytes=%d, buffers=%d, mappedBytes=%d, limitBytes=%d"
        .formatted(usedBytes(), namedBytes(), buffers(), mappedBytes(), limitBytes());
  }
}
