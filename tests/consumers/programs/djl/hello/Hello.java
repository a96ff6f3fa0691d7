package hello;

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.core.Linear;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.dataset.ArrayDataset;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.Tracker;
import io.ctxpool.ContextPool;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.djl.ScopedTrainer;

/** Learns y = 16x in a scope, and prints the answer for 10 from the scope's own buffer. */
public class Hello {
  public static void main(String[] args) throws Exception {
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(1, 1);
        Model model = Model.newInstance("line", Device.cpu())) {
      model.setBlock(Linear.builder().setUnits(1).optBias(false).build());
      NDArray x = model.getNDManager().ones(new Shape(1, 1));
      var data = new ArrayDataset.Builder().setData(x).optLabels(x.mul(16)).setSampling(1, false);
      var sgd = Optimizer.sgd().setLearningRateTracker(Tracker.fixed(0.5f));
      var config = new DefaultTrainingConfig(Loss.l2Loss()).optOptimizer(sgd.build());
      try (ScopedTrainer trainer = ScopedTrainer.open(gpu.scope("line"), pool, model, config)) {
        trainer.initialize(x.getShape());
        trainer.fit(30, data.build(), null);
      }
      float[] weight = new float[1];
      try (Lease ctx = pool.acquire(0)) {
        ctx.download(gpu.buffer("line/parameters/weight"), weight);
      }
      System.out.println(Math.round(10 * weight[0]));
    }
  }
}
