package io.ctxpool;

import java.util.Objects;
import org.jspecify.annotations.Nullable;

/** The rarer choices of a product, which is {@code c = activation(alpha·a·b + beta·c + bias)}. */
public final class GemmOptions {
  final int flags;
  final double alpha;
  final double beta;
  final @Nullable DeviceBuffer bias;

  private GemmOptions(Builder builder) {
    flags =
        (builder.transposeA ? 1 : 0)
            | (builder.transposeB ? 2 : 0)
            | (builder.tf32 ? 4 : 0)
            | (builder.activation.code << 3);
    bias = builder.bias;
    alpha = builder.alpha;
    beta = builder.beta;
  }

  /** Starts from a plain {@code c = a·b}. */
  public static Builder builder() {
    return new Builder();
  }

  /** Builds {@link GemmOptions}. */
  public static final class Builder {
    private boolean transposeA;
    private boolean transposeB;
    private boolean tf32;
    private double alpha = 1;
    private double beta;
    private @Nullable DeviceBuffer bias;
    private Activation activation = Activation.NONE;

    private Builder() {}

    /** Takes the transpose of {@code a}. */
    public Builder transposeA(boolean transpose) {
      this.transposeA = transpose;
      return this;
    }

    /** Takes the transpose of {@code b}. */
    public Builder transposeB(boolean transpose) {
      this.transposeB = transpose;
      return this;
    }

    /** Scales the product. 1 by default. */
    public Builder alpha(double alpha) {
      this.alpha = alpha;
      return this;
    }

    /** Scales what {@code c} held. With 0, the default, {@code c} is not read. */
    public Builder beta(double beta) {
      this.beta = beta;
      return this;
    }

    /** Lets a GPU round {@code F32} input to 10 bits of mantissa, for its tensor cores. */
    public Builder tf32(boolean allowed) {
      this.tf32 = allowed;
      return this;
    }

    /** Adds this vector, of the type of {@code c}, to each row of the result. */
    public Builder bias(DeviceBuffer bias) {
      this.bias = Objects.requireNonNull(bias, "bias");
      return this;
    }

    /** Applied to each element last. */
    public Builder activation(Activation activation) {
      this.activation = Objects.requireNonNull(activation, "activation");
      return this;
    }

    /** The options, which never change and can be used again. */
    public GemmOptions build() {
      return new GemmOptions(this);
    }
  }
}
