package io.ctxpool.onnxruntime;

import ai.onnxruntime.OrtSession.SessionOptions;
import io.ctxpool.DeviceBuffer;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import org.jspecify.annotations.Nullable;

/** How to open an {@link OnnxModel}. */
public final class OnnxOptions {
  static final OnnxOptions DEFAULTS = builder().build();

  final @Nullable SessionOptions sessionOptions;
  final @Nullable Integer device;
  final Map<String, DeviceBuffer> weights;
  final Map<String, String> cudaOptions;

  private OnnxOptions(Builder builder) {
    sessionOptions = builder.sessionOptions;
    device = builder.device;
    weights = builder.weights;
    cudaOptions = Map.copyOf(builder.cudaOptions);
  }

  /** Starts from ONNX Runtime's defaults, with the model's own weights. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link OnnxOptions}. */
  public static final class Builder {
    /** Each would take the model's memory or its work out of the pool's hands. */
    private static final Set<String> RESERVED =
        Set.of(
            "device_id",
            "has_user_compute_stream",
            "user_compute_stream",
            "use_ep_level_unified_stream",
            "do_copy_in_default_stream",
            "enable_cuda_graph",
            "gpu_mem_limit",
            "gpu_external_alloc",
            "gpu_external_free",
            "gpu_external_empty_cache");

    private @Nullable SessionOptions sessionOptions;
    private @Nullable Integer device;
    private Map<String, DeviceBuffer> weights = Map.of();
    private final Map<String, String> cudaOptions = new LinkedHashMap<>();

    private Builder() {}

    /**
     * Your own options, with no execution provider: the model adds the one that suits the back end.
     * Each open copies them, so they stay yours to use again and to close.
     */
    public Builder sessionOptions(SessionOptions options) {
      this.sessionOptions = Objects.requireNonNull(options, "options");
      return this;
    }

    /** The device. By default it is that of the scope's first buffer, or else 0. */
    public Builder device(int device) {
      this.device = device;
      return this;
    }

    /**
     * Named buffers of the scope that take the place of the model's weights, by the model's names
     * for those. The scope's {@code restore} and {@code load} then replace them between runs.
     */
    public Builder weights(Map<String, DeviceBuffer> weights) {
      this.weights = Map.copyOf(weights);
      return this;
    }

    /**
     * A setting of the CUDA provider, such as {@code use_tf32}. The host back end ignores it.
     *
     * @throws IllegalArgumentException for those that choose the device, the stream or the memory,
     *     and for CUDA graphs
     */
    public Builder cudaOption(String key, String value) {
      if (RESERVED.contains(key)) {
        throw new IllegalArgumentException(
            "the CUDA provider's "
                + key
                + " cannot be set: the pool decides a model's device, streams and memory");
      }
      cudaOptions.put(key, Objects.requireNonNull(value, "value"));
      return this;
    }

    /** The options, which never change and can be used again. */
    public OnnxOptions build() {
      return new OnnxOptions(this);
    }
  }
}
