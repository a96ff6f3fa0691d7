// What the examples of docs/allocators.md take as given.

import io.ctxpool.*;
import java.util.List;

abstract class Given {
  ContextPool pool;
  Scope scope;
  DeviceBuffer input;
  long modelBytes;

  static class Library {
    static native long load(long functions, long id);

    static native float score(long input);

    static native void unload();
  }
}
