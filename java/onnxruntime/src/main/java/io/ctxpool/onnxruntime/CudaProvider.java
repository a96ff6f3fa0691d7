package io.ctxpool.onnxruntime;

import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtProvider;
import ai.onnxruntime.OrtSession.SessionOptions;
import ai.onnxruntime.providers.OrtCUDAProviderOptions;
import java.util.Map;
import java.util.OptionalLong;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Adds ONNX Runtime's CUDA provider, or says what is missing. */
final class CudaProvider {
  /** How the dynamic loader names a library that it did not find. */
  private static final Pattern NOT_FOUND =
      Pattern.compile("(lib[\\w.+-]+): cannot open shared object file");

  private CudaProvider() {}

  static void add(
      SessionOptions options, int ordinal, OptionalLong stream, Map<String, String> settings)
      throws OrtException {
    if (!OrtEnvironment.getAvailableProviders().contains(OrtProvider.CUDA)) {
      throw new IllegalStateException(
          "this ONNX Runtime has no CUDA provider. Depend on"
              + " com.microsoft.onnxruntime:onnxruntime_gpu in place of"
              + " com.microsoft.onnxruntime:onnxruntime, and exclude the latter from other"
              + " dependencies. To run on the CPU, choose the host back end");
    }
    try (OrtCUDAProviderOptions provider = new OrtCUDAProviderOptions(ordinal)) {
      for (Map.Entry<String, String> setting : settings.entrySet()) {
        provider.add(setting.getKey(), setting.getValue());
      }
      if (stream.isPresent()) {
        provider.add("has_user_compute_stream", "1");
        provider.add("user_compute_stream", Long.toString(stream.getAsLong()));
      }
      options.addCUDA(provider);
    } catch (OrtException e) {
      throw explained(e);
    }
  }

  /** Throws something clearer in place of a failure that has a known cure, or else returns it. */
  static OrtException explained(OrtException failure) {
    String message = String.valueOf(failure.getMessage());
    Matcher library = NOT_FOUND.matcher(message);
    // Newer versions load cuDNN at the first operator that needs it, by several names.
    boolean lacksCudnn = message.contains("cuDNN is unavailable");
    if (lacksCudnn || library.find()) {
      throw new IllegalStateException(
          "ONNX Runtime's CUDA provider needs "
              + (lacksCudnn ? "libcudnn.so.9" : library.group(1))
              + ", which was not found. Install the CUDA or cuDNN release of that major version,"
              + " and put its libraries on LD_LIBRARY_PATH",
          failure);
    }
    if (message.contains("CUDAExecutionProvider has already been registered")) {
      throw new IllegalArgumentException(
          "leave the CUDA provider out of the session options: the model adds it, with the settings"
              + " given to OnnxOptions.Builder.cudaOption",
          failure);
    }
    return failure;
  }
}
