package io.ctxpool;

import java.lang.ref.Reference;

/**
 * Keeps a buffer's memory allocated, even if the buffer, its scope or the runtime closes first. It
 * lasts until it is closed or unreachable.
 *
 * @see DeviceBuffer#retain
 */
public final class RetainedMemory implements AutoCloseable {
  private static final Resource.Kind HANDLE = new Resource.Kind(NativeBuffer::forgetRetained);

  private final long handle;
  private final Resource resource;

  RetainedMemory(long handle) {
    this.handle = handle;
    this.resource = Resource.of(this, null, HANDLE, handle);
  }

  /**
   * The device pointer. If the scope is evictable, or the runtime can be suspended, it is valid
   * only in a lease that names the scope or an interop block that declares the buffer.
   */
  public long address() {
    try {
      return NativeBuffer.retainedAddress(handle);
    } finally {
      Reference.reachabilityFence(this);
    }
  }

  /** Lets the memory go, if its buffer has closed. Closing again does nothing. */
  @Override
  public void close() {
    resource.close();
  }
}
