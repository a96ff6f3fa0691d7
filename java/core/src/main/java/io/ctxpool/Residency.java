package io.ctxpool;

/** Where an evictable scope's bytes are. */
public enum Residency {
  /** On its devices. A plain scope always is. */
  DEVICE,
  /** In pinned host memory. */
  HOST,
  /** In the spill folder. */
  DISK;

  static Residency of(int code) {
    return code == 0 ? DEVICE : code == 1 ? HOST : DISK;
  }
}
