package io.ctxpool.djl;

import static org.junit.jupiter.api.Assertions.assertTrue;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.training.EasyTrain;
import ai.djl.training.Trainer;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Location;
import io.ctxpool.Minio;
import io.ctxpool.djl.TrainingRun.Method;
import java.nio.file.Path;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class BucketTest {
  @Test
  void aTrainerAndAListenerResumeFromABucket(@TempDir Path folder) throws Exception {
    try (Minio minio = new Minio(folder)) {
      String said = minio.client(Job.class).run();
      assertTrue(said.contains("the trainer ends the same: true"), said);
      assertTrue(said.contains("the listener has 2 epochs"), said);
    }
  }

  static final class Job {
    public static void main(String[] args) throws Exception {
      GpuRuntime gpu = GpuRuntime.builder().devices(0).open();
      ContextPool pool = gpu.limitedPool(2, 2);
      Device device = TorchInterop.placeOf(gpu.device(0));
      Location bucket = Location.of("s3://bucket/trainer");
      try (TrainingRun first = new TrainingRun(gpu.scope("a"), pool, device, Method.ADAM, 1);
          TrainingRun next = new TrainingRun(gpu.scope("b"), pool, device, Method.ADAM, 2)) {
        first.trainTo(7);
        first.scope.checkpoint(bucket);
        next.scope.restore(bucket);
        System.out.println("the trainer ends the same: " + first.finish(3).equals(next.finish(3)));
      }
      for (String life : new String[] {"c", "d"}) {
        CheckpointListener listener =
            CheckpointListener.builder(gpu.scope(life), pool, Location.of("s3://bucket/listener"))
                .open();
        try (Model model = TrainingRun.model(device, /* random= */ false);
            Trainer trainer =
                model.newTrainer(
                    TrainingRun.config(device, Method.ADAM.optimizer(0))
                        .addTrainingListeners(listener))) {
          listener.initialize(trainer, TrainingRun.INPUT);
          EasyTrain.fit(
              trainer, 1, TrainingRun.data(model.getNDManager(), /* random= */ false), null);
        }
        System.out.println("the listener has " + listener.epochs() + " epochs");
      }
    }
  }
}
