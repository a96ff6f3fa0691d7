package hello;

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import io.ctxpool.ContextPool;
import io.ctxpool.DType;
import io.ctxpool.DeviceBuffer;
import io.ctxpool.GpuRuntime;
import io.ctxpool.Lease;
import io.ctxpool.onnxruntime.OnnxModel;
import io.ctxpool.onnxruntime.OnnxOptions;
import java.util.HexFormat;
import java.util.Map;

/** Runs y = w·x with w replaced by a buffer, which also needs the module's protobuf library. */
public class Hello {
  private static final String MODEL =
      "0808" // ir_version 8
          + "42021011" // opset 17
          + "3a3e120167" // a graph "g", with
          + "0a0e0a01770a017812017922034d756c" // the node y = Mul(w, x),
          + "2a0d080110014201774a0400000000" // the initializer w = [0],
          + "5a0f0a0178120a0a08080112040a020801" // the input x, of one float,
          + "62090a017912040a020801"; // and the output y

  public static void main(String[] args) throws OrtException {
    try (GpuRuntime gpu = GpuRuntime.open();
        ContextPool pool = gpu.limitedPool(1, 1)) {
      DeviceBuffer w = gpu.scope("model").allocate("w", 0, DType.F32, 1);
      try (Lease ctx = pool.acquire(0)) {
        ctx.upload(w, new float[] {16});
      }
      byte[] bytes = HexFormat.of().parseHex(MODEL);
      OnnxOptions options = OnnxOptions.builder().weights(Map.of("w", w)).build();
      try (OnnxModel model = OnnxModel.open(gpu.scope("model"), pool, bytes, options);
          OnnxTensor x =
              OnnxTensor.createTensor(OrtEnvironment.getEnvironment(), new float[] {10});
          OrtSession.Result result = model.run(Map.of("x", x))) {
        System.out.println(((float[]) result.get(0).getValue())[0]);
      }
    }
  }
}
