package io.ctxpool.onnxruntime;

import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;
import ai.onnxruntime.OrtSession.SessionOptions;
import io.ctxpool.DeviceBuffer;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.jspecify.annotations.Nullable;

/** What a session is made from: a file, bytes, or bytes whose external data is beside a file. */
final class ModelSource {
  private static final long LARGEST_MESSAGE = Integer.MAX_VALUE - 8;

  /** The size of the model's own file, and so a guess at that of its weights. */
  final long sizeBytes;

  private final @Nullable Path file;
  private final byte @Nullable [] bytes;

  private ModelSource(@Nullable Path file, byte @Nullable [] bytes, long sizeBytes) {
    this.file = file;
    this.bytes = bytes;
    this.sizeBytes = sizeBytes;
  }

  static ModelSource of(Path model, Map<String, DeviceBuffer> weights) {
    Path file = model.toAbsolutePath();
    if (!Files.isRegularFile(file)) {
      throw new IllegalArgumentException(
          file
              + (Files.isDirectory(file)
                  ? " is a folder: name the .onnx file in it"
                  : " does not exist"));
    }
    try {
      long size = Files.size(file);
      if (weights.isEmpty()) {
        return new ModelSource(file, null, size);
      }
      if (size > LARGEST_MESSAGE) {
        throw new IllegalArgumentException(
            file + " is too large for an .onnx file, which holds under 2 GiB");
      }
      byte[] bytes = WeightsAsInputs.rewrite(Files.readAllBytes(file), weights);
      return new ModelSource(file, bytes, bytes.length);
    } catch (IOException e) {
      throw new UncheckedIOException("cannot read the model " + file, e);
    }
  }

  static ModelSource of(byte[] model, Map<String, DeviceBuffer> weights) {
    byte[] bytes = weights.isEmpty() ? model : WeightsAsInputs.rewrite(model, weights);
    return new ModelSource(null, bytes, bytes.length);
  }

  OrtSession createSession(OrtEnvironment environment, SessionOptions options) throws OrtException {
    if (bytes == null) {
      return environment.createSession(String.valueOf(file), options);
    }
    if (file != null) {
      options.addConfigEntry(
          "session.model_external_initializers_file_folder_path", String.valueOf(file.getParent()));
    }
    return environment.createSession(bytes, options);
  }
}
