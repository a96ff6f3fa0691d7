/**
 * ONNX Runtime's models in a scope's memory and a pool's leases.
 *
 * <ul>
 *   <li>To serve a model to many threads, under the memory limit: {@link OnnxModel}.
 *   <li>To keep inputs and outputs on the device: {@link OnnxModel#run(java.util.Map,
 *       java.util.Map)}.
 *   <li>To replace weights while serving: {@link OnnxOptions.Builder#weights}.
 *   <li>To choose the device, or ONNX Runtime's own settings: {@link OnnxOptions}.
 * </ul>
 */
@NullMarked
package io.ctxpool.onnxruntime;

import org.jspecify.annotations.NullMarked;
