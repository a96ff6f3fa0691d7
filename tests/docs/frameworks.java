// What the examples of docs/frameworks.md take as given.

import static org.bytedeco.cuda.global.cublas.cublasSscal_v2;

import io.ctxpool.*;
import io.ctxpool.javacpp.*;
import io.ctxpool.micrometer.*;
import io.micrometer.core.instrument.MeterRegistry;
import java.nio.file.Path;
import java.util.List;
import org.bytedeco.javacpp.FloatPointer;

abstract class Given {
  GpuRuntime gpu;
  ContextPool pool;
  Path dir;
  MeterRegistry registry;
}
