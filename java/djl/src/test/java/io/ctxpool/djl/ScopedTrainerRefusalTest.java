package io.ctxpool.djl;

import static io.ctxpool.Failures.assertFails;
import static io.ctxpool.djl.TrainingRun.INPUT;

import ai.djl.Device;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.EasyTrain;
import ai.djl.training.optimizer.Optimizer;
import io.ctxpool.CheckpointException;
import io.ctxpool.Scope;
import io.ctxpool.djl.TrainingRun.Method;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;

class ScopedTrainerRefusalTest extends TrainerFixture {
  @Test
  void aCheckpointOfAnotherModelOrOptimizerIsRefused() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    run.scope.checkpoint(dir);

    Scope restored = gpu.scope("restored");
    restored.restore(dir);
    ScopedTrainer late = open(restored, smallModel(), config(Method.ADAM));
    assertFails(REFUSED, () -> late.initialize(INPUT), "another model");

    Scope live = gpu.scope("live");
    ScopedTrainer early = open(live, smallModel(), config(Method.ADAM));
    early.initialize(INPUT);
    assertFails(CheckpointException.class, () -> live.restore(dir), "another model");
    assertFails(REFUSED, () -> early.fit(1, run.data, null), "another model");

    Scope other = run("other", Method.MOMENTUM, 1).scope;
    assertFails(CheckpointException.class, () -> other.restore(dir), "another optimizer");
  }

  @Test
  void aDamagedRecordIsRefused() {
    byte[] whole =
        new TrainingRecord(TrainingProgress.START, 1, List.of("a"), Map.of("w", 1)).encode();
    for (int length = 0; length < whole.length; length++) {
      byte[] part = Arrays.copyOf(whole, length);
      if (length != TrainingProgress.BYTES) {
        assertFails(REFUSED, () -> TrainingRecord.decode(part, 0), "the saved progress");
      }
    }
    whole[TrainingProgress.BYTES + 3] = 2;
    assertFails(REFUSED, () -> TrainingRecord.decode(whole, 0), "version 2");
  }

  @Test
  void misuseIsRefusedWithItsRemedy() throws Exception {
    TrainingRun run = run("run", Method.ADAM, 1);
    ScopedTrainer trainer = run.trainer;
    assertFails(MISUSED, () -> EasyTrain.fit(trainer, 1, run.data, null), "trainer.fit");
    assertFails(MISUSED, () -> trainer.initialize(INPUT), "already");
    assertFails(REFUSED, () -> trainer.fit(-1, run.data, null), "at least 0");
    assertFails(MISUSED, () -> trainer.run(() -> run.finish(1)), "inside another");
    assertFails(MISUSED, () -> trainer.run(() -> run.scope.checkpoint(dir)), "interop");
    assertFails(REFUSED, () -> open(run.scope, smallModel(), config(Method.ADAM)), "djl-progress");

    Scope scope = gpu.scope("other");
    DefaultTrainingConfig two =
        config(Method.ADAM).optDevices(new Device[] {device, Device.gpu(7)});
    DefaultTrainingConfig rms = TrainingRun.config(device, Optimizer.rmsprop().build());
    assertFails(REFUSED, () -> open(scope, smallModel(), two), "optDevices");
    assertFails(REFUSED, () -> open(scope, smallModel(), rms), "RmsProp");

    DefaultTrainingConfig used = config(Method.ADAM);
    ScopedTrainer first = open(scope, smallModel(), used);
    assertFails(MISUSED, () -> first.fit(1, run.data, null), "initialize");
    first.initialize(INPUT);
    first.fit(1, run.data, null);
    assertFails(REFUSED, () -> open(gpu.scope("third"), smallModel(), used), "used already");
    first.getModel().getBlock().clear();
    assertFails(MISUSED, () -> first.fit(2, run.data, null), "closed or loaded");

    Device elsewhere = device.isGpu() ? Device.cpu() : Device.gpu();
    ScopedTrainer astray =
        open(
            gpu.scope("astray"),
            keep(TrainingRun.model(elsewhere, false)),
            TrainingRun.config(elsewhere, Method.ADAM.optimizer(0)));
    assertFails(REFUSED, () -> astray.initialize(INPUT), "make the model there");

    trainer.close();
    assertFails(MISUSED, () -> run.finish(1), "closed");
  }
}
