package io.ctxpool.djl;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.pytorch.engine.PtNDArray;
import ai.djl.pytorch.engine.PtNDManager;
import java.nio.Buffer;

/** A PyTorch array whose elements are a buffer's, and stay so whatever DJL does with it. */
final class BufferView extends PtNDArray {
  private final ViewedMemory memory;

  private BufferView(PtNDManager manager, long tensor, ViewedMemory memory) {
    super(manager, tensor);
    this.memory = memory;
  }

  /** The memory must be resident, and held for the manager. */
  static NDArray of(ViewedMemory memory, NDManager manager) {
    long tensor = memory.newTensor();
    BufferView view;
    try {
      view = new BufferView((PtNDManager) manager, tensor, memory);
    } catch (RuntimeException e) {
      LibTorch.delete(tensor);
      throw e;
    }
    // The view holds the memory too, in case it is detached from its manager.
    memory.hold(view);
    return view;
  }

  @Override
  public void attach(NDManager manager) {
    holdFor(manager);
    super.attach(manager);
  }

  @Override
  public void tempAttach(NDManager manager) {
    holdFor(manager);
    super.tempAttach(manager);
  }

  /** Copies, where DJL would give the array other memory. */
  @Override
  public void set(Buffer data) {
    try (NDManager scratch = getManager().newSubManager(getDevice())) {
      intern(scratch.create(data, getShape(), getDataType()));
    }
  }

  /** Copies, where DJL would give the array other memory. */
  @Override
  public void intern(NDArray replacement) {
    DjlBuffers.checkAlike(replacement, memory.buffer());
    LibTorch.copy(getManager().from(replacement).getHandle(), getHandle());
    replacement.close();
  }

  @Override
  public void close() {
    super.close();
    memory.release(this, getManager());
  }

  private void holdFor(NDManager manager) {
    if (!isReleased()) {
      memory.holdUntilClosed(manager);
    }
  }
}
