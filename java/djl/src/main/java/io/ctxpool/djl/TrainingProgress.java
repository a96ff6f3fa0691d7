package io.ctxpool.djl;

import java.nio.ByteBuffer;

/** How far a training run has got. */
record TrainingProgress(int epochs, long batchesInEpoch, long batches) {
  /** The name that it is registered under, in the scope that it is saved with. */
  static final String STATE_NAME = "djl-progress";

  static final TrainingProgress START = new TrainingProgress(0, 0, 0);
  static final int BYTES = Integer.BYTES + 2 * Long.BYTES;

  TrainingProgress afterBatch() {
    return new TrainingProgress(epochs, batchesInEpoch + 1, batches + 1);
  }

  /** After a batch that is not the dataset's, so that the place in the epoch stays. */
  TrainingProgress afterOwnBatch() {
    return new TrainingProgress(epochs, batchesInEpoch, batches + 1);
  }

  TrainingProgress afterEpoch() {
    return new TrainingProgress(epochs + 1, 0, batches);
  }

  byte[] encode() {
    return ByteBuffer.allocate(BYTES)
        .putInt(epochs)
        .putLong(batchesInEpoch)
        .putLong(batches)
        .array();
  }

  static TrainingProgress decode(byte[] state) {
    if (state.length != BYTES) {
      throw new IllegalArgumentException(
          "the saved progress takes " + state.length + " bytes, not " + BYTES);
    }
    ByteBuffer fields = ByteBuffer.wrap(state);
    return new TrainingProgress(fields.getInt(), fields.getLong(), fields.getLong());
  }
}
