/**
 * Shares a GPU between threads, serves more models than fit, checkpoints a job, and frees an idle
 * GPU.
 *
 * <p>Most programs need five types. A {@link GpuRuntime} stands for the devices. It makes a {@link
 * ContextPool}, from which a thread takes a {@link Lease} to work on a {@link DeviceBuffer}. A
 * {@link Scope} holds the named buffers of one model or job.
 *
 * <pre>{@code
 * try (GpuRuntime gpu = GpuRuntime.open();
 *     ContextPool pool = gpu.limitedPool(8, 8)) {
 *   Scope job = gpu.scope("job");
 *   DeviceBuffer weights = job.allocate("weights", 0, DType.F32, 2, 2);
 *   job.restoreIfPresent(Path.of("state"));
 *   try (Lease ctx = pool.acquire(job)) {
 *     ctx.upload(weights, new float[] {1, 2, 3, 4});
 *   }
 *   job.checkpoint(Path.of("state"));
 * }
 * }</pre>
 *
 * <h2>By task</h2>
 *
 * <dl>
 *   <dt>Share a GPU between threads
 *   <dd>{@link GpuRuntime#limitedPool}, then {@link ContextPool#acquire()}. Tune them with {@link
 *       PoolOptions} and {@link AcquireOptions}.
 *   <dt>Allocate and copy
 *   <dd>{@link Scope#allocate} for what a checkpoint should hold, and {@link Lease#temporary} or
 *       {@link Device} for the rest. {@link Context} has the copies, and a {@link PinnedBuffer}
 *       lets them overlap other work.
 *   <dt>Compute
 *   <dd>{@link Blas} and {@link Solver}; {@link GpuRuntime#loadKernel} and {@link Launch} for your
 *       own kernels. A {@link Recording} runs many small calls as one.
 *   <dt>Serve more models than fit
 *   <dd>Set {@link GpuRuntime.Builder#memoryLimit}, open each scope as {@linkplain
 *       ScopeOptions.Builder#evictable evictable}, {@link Scope#load} its weights, and use {@link
 *       ContextPool#acquire(Scope)}.
 *   <dt>Survive preemption
 *   <dd>{@link Scope#restoreIfPresent}, then {@link Scope#checkpointEvery} and {@link
 *       Scope#checkpointOnShutdown}. Run each step through {@link Lease#step}. A {@link
 *       Checkpointable} adds your own state, a {@link Location} names a bucket, and {@link
 *       Checkpoints} lists and verifies what was saved.
 *   <dt>Give the GPU back
 *   <dd>{@link GpuRuntime.Builder#suspendWhenIdle}, or {@link GpuRuntime#suspend} and {@link
 *       GpuRuntime#resume}.
 *   <dt>Use several GPUs
 *   <dd>The {@link Coordinator} runs each {@link Task} on a device, and a {@link Splitter} shares
 *       out a range.
 *   <dt>Work with another native library
 *   <dd>{@link Context#interop} lends it a stream and handles, and a {@link ScopeAllocator} lends
 *       it memory.
 *   <dt>Watch and operate
 *   <dd>{@link Health}, {@link PoolStats}, {@link MemoryStats}, {@link ResidencyStats} and {@link
 *       CheckpointStats}. {@link GpuRuntime#serve} lets an operator in.
 * </dl>
 *
 * <h2>Errors</h2>
 *
 * <p>Misuse throws {@link IllegalArgumentException} or {@link IllegalStateException}. Other
 * failures throw {@link GpuException} or a subclass: {@link PoolTimeoutException}, {@link
 * OutOfDeviceMemoryException}, {@link CheckpointException}, {@link NumericalException}, or {@link
 * FatalDeviceException}, after which the device needs a new process.
 */
@NullMarked
package io.ctxpool;

import org.jspecify.annotations.NullMarked;
