package io.ctxpool;

import java.time.Duration;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentSkipListMap;
import java.util.concurrent.TimeUnit;

/** A runtime's open allocators, which close with their scopes. */
final class Allocators {
  private static final Duration LONGEST_WAIT = Duration.ofSeconds(10);

  /** By the scope's prefix, and then the allocator's id. */
  private final ConcurrentSkipListMap<String, ScopeAllocator> open = new ConcurrentSkipListMap<>();

  void add(ScopeAllocator allocator) {
    open.put(key(allocator), allocator);
  }

  void remove(ScopeAllocator allocator) {
    open.remove(key(allocator));
  }

  /** Those of a scope and of the scopes inside it. */
  List<ScopeAllocator> under(String prefix) {
    return open.tailMap(prefix).entrySet().stream()
        .takeWhile(entry -> entry.getKey().startsWith(prefix))
        .map(Map.Entry::getValue)
        .toList();
  }

  /**
   * Closes them all. One that is in use is torn down when its last call ends, so this waits a while
   * for those, after closing the pools to fail the calls that are only queued.
   */
  void closeAll(Collection<ContextPool> pools) {
    under("").forEach(ScopeAllocator::close);
    List<ScopeAllocator> busy = under("");
    if (!busy.isEmpty()) {
      pools.forEach(ContextPool::close);
    }
    long deadline = System.nanoTime() + LONGEST_WAIT.toNanos();
    try {
      for (ScopeAllocator allocator : busy) {
        var unused = allocator.released.await(deadline - System.nanoTime(), TimeUnit.NANOSECONDS);
      }
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    }
  }

  private static String key(ScopeAllocator allocator) {
    return allocator.scope.prefix + allocator.id();
  }
}
