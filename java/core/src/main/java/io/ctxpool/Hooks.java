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

  /** The next step of the ladder for a native thread, or none. */
  int[] relieve(int device, long bytes, int step, boolean willWait) {
    int next = pressure.step(device, bytes, step, MemoryPressure.progress(), willWait);
    return next == MemoryPressure.GIVE_UP ? new int[0] : new int[] {next};
  }

  /** The ids and names, in turn, of those who hold or wait for a context. */
  String[] names() {
    Map<Long, String> names = new HashMap<>();
    pools.forEach(pool -> pool.nameOwners(names::put));
    return names.entrySet().stream()
        .flatMap(name -> Stream.of(name.getKey().toString(), wellFormed(name.getValue())))
        .toArray(String[]::new);
  }

  private static String wellFormed(String text) {
    return new String(text.getBytes(StandardCharsets.UTF_8), StandardCharsets.UTF_8);
  }
}
