package io.ctxpool;

/** The application's last chance to free device memory before an allocation fails. */
@FunctionalInterface
public interface MemoryPressureListener {
  /**
   * Closes buffers that can be spared. The allocation is then tried again, and this is called again
   * for as long as it frees something. It runs with no lock held: on the allocating thread, or for
   * an acquire on one of the library's.
   *
   * @param device the index of the device that is full
   * @param bytesNeeded the size of the allocation, reservation or scope
   */
  void onMemoryPressure(int device, long bytesNeeded);
}
