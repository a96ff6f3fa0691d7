// What the examples of docs/onnxruntime.md take as given.

import io.ctxpool.*;
import io.ctxpool.onnxruntime.*;
import java.nio.file.Path;
import java.util.Map;

abstract class Given {
  GpuRuntime gpu;
  ContextPool pool;
  Scope scope;
  OnnxModel model;
  DeviceBuffer images, corpus, scores;
}
