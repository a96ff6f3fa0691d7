package io.ctxpool.djl;

import ai.djl.training.Trainer;
import java.util.SplittableRandom;

/**
 * Seeds DJL and PyTorch from a run's seed and its place. DJL cannot read or set the state of
 * PyTorch's generators, and this way a checkpoint does not need it.
 */
final class Seeds {
  private static final long SHUFFLE = 0;
  private static final long LOADING = 1;
  private static final long PASS = 2;
  private static final long OWN_WORK = 3;

  private Seeds() {}

  static void forShuffle(Trainer trainer, long seed, int epoch) {
    set(trainer, seed, SHUFFLE, epoch);
  }

  static void forLoading(Trainer trainer, long seed, int epoch, long batchInEpoch) {
    set(trainer, seed, LOADING, epoch, batchInEpoch);
  }

  static void forPass(Trainer trainer, long seed, long batch, int passInBatch) {
    set(trainer, seed, PASS, batch, passInBatch);
  }

  static void forOwnWork(Trainer trainer, long seed, long batch) {
    set(trainer, seed, OWN_WORK, batch);
  }

  private static void set(Trainer trainer, long seed, long... place) {
    long mixed = seed;
    for (long part : place) {
      mixed = new SplittableRandom(mixed + part).nextLong();
    }
    trainer.getManager().getEngine().setRandomSeed((int) mixed);
  }
}
