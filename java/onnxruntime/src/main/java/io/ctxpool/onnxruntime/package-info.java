/** ONNX Runtime's models in a scope's memory and a pool's leases. Start from {@link OnnxModel}. */
@NullMarked
package io.ctxpool.onnxruntime;

import org.jspecify.annotations.NullMarked;
