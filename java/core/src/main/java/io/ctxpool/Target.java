package io.ctxpool;

import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import org.jspecify.annotations.Nullable;

/**
 * Where calls go: to a pool's context, or with a pool of 0 into a recorder.
 *
 * @param owner that context or recorder, which a call must keep reachable
 * @param recorded the buffers that a recorder's calls have used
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
