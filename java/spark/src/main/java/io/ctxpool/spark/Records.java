package io.ctxpool.spark;

import io.ctxpool.Location;
import java.io.IOException;
import java.util.List;
import java.util.Optional;

/** The place where a stage keeps its small files, none of which is ever replaced. */
interface Records {
  Location locate(String name);

  /** Empty if the place is not there yet. */
  List<String> names() throws IOException;

  Optional<String> read(String name) throws IOException;

  /** Makes a file, whole and durable, unless there is one of that name. Says whether it did. */
  boolean create(String name, String text) throws IOException;

  void delete(String name) throws IOException;

  /** Whether a generation that another executor has committed to this part can be seen here. */
  boolean hasGeneration(String part, long generation);
}
