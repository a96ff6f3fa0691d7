package io.ctxpool.djl;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/**
 * What a checkpoint holds of a training run, beside its buffers. It starts as {@link
 * CheckpointListener}'s does, which is the progress alone.
 *
 * @param seed what the random numbers of every batch and shuffle are derived from
 * @param moments the names of the arrays that the optimizer keeps for each parameter
 * @param updates the optimizer's count for every parameter, by name. It is empty in a listener's
 *     checkpoint, and in one from before the model was initialized
 */
record TrainingRecord(
    TrainingProgress progress, long seed, List<String> moments, Map<String, Integer> updates) {
  private static final int VERSION = 1;

  byte[] encode() {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    try (DataOutputStream out = new DataOutputStream(bytes)) {
      out.write(progress.encode());
      out.writeInt(VERSION);
      out.writeLong(seed);
      out.writeInt(moments.size());
      for (String moment : moments) {
        out.writeUTF(moment);
      }
      out.writeInt(updates.size());
      for (Map.Entry<String, Integer> count : new TreeMap<>(updates).entrySet()) {
        out.writeUTF(count.getKey());
        out.writeInt(count.getValue());
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
    return bytes.toByteArray();
  }

  /** A listener saves no seed, so its record gets {@code defaultSeed}. */
  static TrainingRecord decode(byte[] state, long defaultSeed) {
    try (DataInputStream in = new DataInputStream(new ByteArrayInputStream(state))) {
      TrainingProgress progress = TrainingProgress.decode(in.readNBytes(TrainingProgress.BYTES));
      if (in.available() == 0) {
        return new TrainingRecord(progress, defaultSeed, List.of(), Map.of());
      }
      int version = in.readInt();
      if (version != VERSION) {
        throw new IllegalArgumentException(
            "the saved progress has version " + version + ", and this ctxpool reads " + VERSION);
      }
      long seed = in.readLong();
      List<String> moments = new ArrayList<>();
      for (int left = in.readInt(); left > 0; left--) {
        moments.add(in.readUTF());
      }
      Map<String, Integer> updates = new TreeMap<>();
      for (int left = in.readInt(); left > 0; left--) {
        updates.put(in.readUTF(), in.readInt());
      }
      return new TrainingRecord(progress, seed, moments, updates);
    } catch (IOException e) {
      throw new IllegalArgumentException("the saved progress is cut short or damaged", e);
    }
  }
}
