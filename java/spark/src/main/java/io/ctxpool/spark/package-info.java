/**
 * ctxpool on Apache Spark.
 *
 * <ul>
 *   <li>To give each executor a runtime: name {@link CtxpoolPlugin} in {@code spark.plugins}.
 *   <li>To use the GPU in a task: {@link GpuTask#current}.
 *   <li>To start a stage's tasks together: {@link BarrierStage}.
 *   <li>To checkpoint and resume all of them as one: {@link GpuTask#resume(io.ctxpool.Location)}
 *       and {@link StageCheckpoints}.
 * </ul>
 */
@NullMarked
package io.ctxpool.spark;

import org.jspecify.annotations.NullMarked;
