package io.ctxpool.djl;

import ai.djl.training.Trainer;
import ai.djl.training.dataset.Batch;
import ai.djl.training.dataset.Dataset;
import ai.djl.translate.TranslateException;
import java.io.IOException;
import java.util.Iterator;
import org.jspecify.annotations.Nullable;

/** Finds the batch that follows some progress, in the order that its epoch has in every run. */
final class BatchCursor {
  private @Nullable Dataset dataset;
  private @Nullable Iterator<Batch> batches;
  private int epoch;
  private long position;

  /** Null at the end of the epoch. */
  @SuppressWarnings("ReferenceEquality")
  @Nullable Batch next(Trainer trainer, Dataset from, TrainingProgress progress, long seed)
      throws IOException, TranslateException {
    Iterator<Batch> rest = batches;
    // Stays null if this throws, since the iterator's position is then unknown.
    batches = null;
    if (rest == null
        || dataset != from
        || epoch != progress.epochs()
        || position != progress.batchesInEpoch()) {
      dataset = from;
      epoch = progress.epochs();
      // First, since a dataset may draw random numbers the one time that it is prepared.
      from.prepare();
      Seeds.forShuffle(trainer, seed, epoch);
      rest = trainer.iterateDataset(from).iterator();
      for (position = 0; position < progress.batchesInEpoch(); ) {
        Batch skipped = load(trainer, rest, seed);
        if (skipped == null) {
          return null;
        }
        skipped.close();
      }
    }
    Batch batch = load(trainer, rest, seed);
    batches = batch == null ? null : rest;
    return batch;
  }

  /** Has the next call start its epoch afresh, as it must once the seed may have changed. */
  void forget() {
    batches = null;
  }

  private @Nullable Batch load(Trainer trainer, Iterator<Batch> rest, long seed) {
    Seeds.forLoading(trainer, seed, epoch, position++);
    return rest.hasNext() ? rest.next() : null;
  }
}
