/**
 * ctxpool's figures for Micrometer.
 *
 * <ul>
 *   <li>To watch a pool's contexts, waiters and timeouts: {@link ContextPoolMetrics}.
 *   <li>To watch memory, evictable scopes and checkpoints: {@link GpuRuntimeMetrics}.
 * </ul>
 */
@NullMarked
package io.ctxpool.micrometer;

import org.jspecify.annotations.NullMarked;
