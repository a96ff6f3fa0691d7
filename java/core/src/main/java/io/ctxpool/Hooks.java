package io.ctxpool;

import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;

/** What the native library asks of one runtime's Java side, from any thread. */
final class Hooks {
  final MemoryPressure pressure;
  final Set<ContextPool> pools = ConcurrentHashMap.newKeySet();

  Hooks(MemoryPressure pressure) {
    this.pressure = pressure;
  }

  /**
   * {@link MemoryPressure#step} for a native thread. It returns the next step, or none to give up.
   */
  int[] relieve(int device, long bytes, int step, boolean willWait) {
    int next = pressure.step(device, bytes, step, MemoryPressure.progress(), willWait);
    return next == MemoryPressure.GIVE_UP ? new int[0] : new int[] {next};
  }

  /** Each owner's id and then its name, for those who hold or wait for a context. */
  String[] names() {
    Map<Long, String> names = new HashMap<>();
    pools.forEach(pool -> pool.nameOwners(names::put));
    return names.entrySet().stream()
        .flatMap(name -> Stream.of(name.getKey().toString(), wellFormed(name.getValue())))
        .toArray(String[]::new);
  }

  /** Replaces lone surrogates, which a Rust string cannot hold. */
  private static String wellFormed(String text) {
    return new String(text.getBytes(StandardCharsets.UTF_8), StandardCharsets.UTF_8);
  }
}
