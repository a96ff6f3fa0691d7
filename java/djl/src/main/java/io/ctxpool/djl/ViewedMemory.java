package io.ctxpool.djl;

import ai.djl.Device;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.RetainedMemory;
import java.util.Collections;
import java.util.IdentityHashMap;
import java.util.Set;

/**
 * The memory of a buffer that PyTorch's tensors point into. Such a tensor has no deleter, and its
 * slices and autograd's aliases outlive it unseen. They belong to its manager, though, so the
 * memory stays allocated until every manager that has had the tensor is closed.
 */
final class ViewedMemory {
  private final DeviceBuffer buffer;
  private final RetainedMemory retained;
  private final long address;
  private final Set<Object> holders = Collections.newSetFromMap(new IdentityHashMap<>());

  /** Keeps {@code retained} until the manager, and any later holder, is done with it. */
  ViewedMemory(DeviceBuffer buffer, RetainedMemory retained, NDManager manager) {
    this.buffer = buffer;
    this.retained = retained;
    try {
      this.address = retained.address();
      holdUntilClosed(manager);
    } catch (RuntimeException e) {
      retained.close();
      throw e;
    }
  }

  DeviceBuffer buffer() {
    return buffer;
  }

  long address() {
    return address;
  }

  /** A new tensor over all of it. The memory must be resident, as it is in an interop block. */
  long newTensor() {
    return LibTorch.tensorOver(
        address, buffer.dtype(), buffer.shape(), TorchInterop.placeOf(buffer.device()));
  }

  void holdUntilClosed(NDManager manager) {
    if (hold(manager)) {
      try {
        manager.attachInternal(NDManager.nextUid(), () -> release(manager, manager));
      } catch (RuntimeException e) {
        drop(manager);
        throw e;
      }
    }
  }

  /** Returns whether the holder is a new one. */
  synchronized boolean hold(Object holder) {
    return holders.add(holder);
  }

  /** Lets the memory go if this was its last holder. The manager only names the engine. */
  void release(Object holder, NDManager manager) {
    if (drop(holder)) {
      try (retained) {
        Device place = TorchInterop.placeOf(buffer.device());
        if (place.isGpu() && buffer.isClosed()) {
          awaitPyTorch(manager, place);
        }
      }
    }
  }

  private synchronized boolean drop(Object holder) {
    return holders.remove(holder) && holders.isEmpty();
  }

  /**
   * No block can declare a closed buffer, so ctxpool knows nothing of the work on it since. Reading
   * a number back waits for all of that: see Note [Fork and join] in {@link TorchInterop}.
   */
  private static void awaitPyTorch(NDManager closing, Device place) {
    try (NDManager manager = closing.getEngine().newBaseManager(place)) {
      manager.zeros(new Shape(1)).toByteBuffer();
    }
  }
}
