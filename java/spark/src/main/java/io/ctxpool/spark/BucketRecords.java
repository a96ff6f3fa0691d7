package io.ctxpool.spark;

import io.ctxpool.Checkpoints;
import io.ctxpool.Location;
import java.util.List;
import java.util.Optional;

/** Objects under a URL. Each is made by a put that cannot replace one. */
final class BucketRecords implements Records {
  private final String url;

  BucketRecords(Location root) {
    this.url = root.toString().replaceFirst("/+$", "");
  }

  @Override
  public Location locate(String name) {
    return Location.of(url + "/" + name);
  }

  @Override
  public List<String> names() {
    return List.of(NativeRecords.names(url));
  }

  @Override
  public Optional<String> read(String name) {
    return Optional.ofNullable(NativeRecords.read(url, name));
  }

  @Override
  public boolean create(String name, String text) {
    return NativeRecords.create(url, name, text);
  }

  @Override
  public void delete(String name) {
    NativeRecords.delete(url, name);
  }

  @Override
  public boolean hasGeneration(String part, long generation) {
    return Checkpoints.generations(locate(part)).stream().anyMatch(it -> it.number() == generation);
  }

  @Override
  public String toString() {
    return url;
  }
}
