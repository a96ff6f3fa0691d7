// What the fragments of docs/tutorial.md take as given. scripts/tutorial.sh builds its whole files.

import io.ctxpool.*;
import java.nio.file.Path;
import java.time.Duration;

abstract class Given {
  Scope job;
  Path folder;
}
