package io.ctxpool;

/** What a product applies to each element of its result, after any bias. */
public enum Activation {
  /** Nothing. */
  NONE(0),
  /** {@code max(x, 0)}. */
  RELU(1),
  /**
   * GELU in its tanh form, {@code x/2·(1 + tanh(√(2/π)·(x + 0.044715·x³)))}, which is within 0.0005
   * of the form with erf.
   */
  GELU(2);

  final int code;

  Activation(int code) {
    this.code = code;
  }
}
