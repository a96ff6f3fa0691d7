// What the examples of docs/djl.md take as given.

import ai.djl.Device;
import ai.djl.Model;
import ai.djl.ndarray.*;
import ai.djl.ndarray.types.Shape;
import ai.djl.training.*;
import ai.djl.training.dataset.Dataset;
import ai.djl.training.loss.Loss;
import io.ctxpool.*;
import io.ctxpool.djl.*;
import java.nio.file.Path;
import java.util.List;

abstract class Given {
  GpuRuntime gpu;
  ContextPool pool;
  Scope scope;
  Path dir;
  Model model;
  Dataset data;
  ScopedTrainer trainer;
}
