/**
 * ctxpool's streams, handles and buffers as JavaCPP's CUDA types.
 *
 * <ul>
 *   <li>To call CUDA through JavaCPP, in order with a context's other work: {@link
 *       JavaCppInterop#run}.
 *   <li>To get the context's stream and handles there: {@link JavaCppInterop#stream}, {@link
 *       JavaCppInterop#cublas} and {@link JavaCppInterop#cusolver}.
 *   <li>To pass a buffer: {@link JavaCppInterop#floats}, or the method for its type.
 * </ul>
 */
@NullMarked
package io.ctxpool.javacpp;

import org.jspecify.annotations.NullMarked;
