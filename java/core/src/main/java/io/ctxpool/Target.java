package io.ctxpool;

import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * What a BLAS call or a launch is made on: a context, which runs it, or a recorder, which keeps it.
 *
 * @param pool the context's pool, or 0 for a recorder
 * @param token the context's token, or the recorder's handle
 * @param owner that context or recorder, which a call must keep reachable
 * @param recorded the buffers that a recorder's calls have used, or null for a context
 */
record Target(
    Calls calls, long pool, long token, Object owner, @Nullable List<DeviceBuffer> recorded) {
  /** Says that a call uses these, and returns the means to make it. */
  Calls using(@Nullable DeviceBuffer... buffers) {
    if (recorded != null) {
      Arrays.stream(buffers).filter(Objects::nonNull).forEach(recorded::add);
    }
    return calls;
  }
}
