package io.ctxpool;

import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentSkipListMap;

/** A runtime's open allocators, which close with their scopes. */
final class Allocators {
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

  private static String key(ScopeAllocator allocator) {
    return allocator.scope.prefix + allocator.id();
  }
}
