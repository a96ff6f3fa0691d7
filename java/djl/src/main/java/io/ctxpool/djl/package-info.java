/**
 * ctxpool's buffers and checkpoints for the Deep Java Library.
 *
 * <ul>
 *   <li>To train inside a scope, on PyTorch: {@link io.ctxpool.djl.ScopedTrainer}.
 *   <li>To view a buffer as an array, or copy between the two: {@link io.ctxpool.djl.DjlBuffers}.
 *   <li>To checkpoint parameters on any engine: {@link io.ctxpool.djl.CheckpointListener}.
 * </ul>
 */
@NullMarked
package io.ctxpool.djl;

import org.jspecify.annotations.NullMarked;
