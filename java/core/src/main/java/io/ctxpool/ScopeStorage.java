package io.ctxpool;

import java.time.Duration;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;

/** The calls of a {@link Scope} that read and write files. They are documented there. */
record ScopeStorage(Scope scope, GpuRuntime runtime) {
  CheckpointResult checkpoint(Location directory, CheckpointOptions options) {
    String path = directory.text;
    Callbacks progress = Callbacks.ofListener(options.progress);
    return new CheckpointResult(
        Operation.cut(
            runtime,
            op ->
                NativeCheckpoints.checkpoint(
                    op.caller, op, scope.scopeHandle, path, options.numbers, progress)));
  }

  CompletableFuture<CheckpointResult> checkpointAsync(
      Location directory, CheckpointOptions options) {
    String path = directory.text;
    Callbacks progress = Callbacks.ofListener(options.progress);
    long pending =
        Operation.cut(
            runtime,
            op -> {
              runtime.finals.beforeAsync();
              return NativeCheckpoints.checkpointAsync(
                  op.caller, op, scope.scopeHandle, path, options.numbers, progress);
            });
    CompletableFuture<CheckpointResult> durable = new CompletableFuture<>();
    Daemons.complete(
        durable,
        () -> durable.complete(new CheckpointResult(NativeCheckpoints.awaitCheckpoint(pending))));
    runtime.pendingCheckpoints.removeIf(CompletableFuture::isDone);
    // The caller gets a copy, so that the runtime's close still waits for the write after a cancel.
    CompletableFuture<CheckpointResult> copy = durable.copy();
    runtime.pendingCheckpoints.add(durable);
    runtime.pendingCheckpoints.add(copy);
    runtime.finals.afterAsync();
    return copy;
  }

  PeriodicCheckpoints checkpointEvery(
      Location directory, Duration period, CheckpointOptions options) {
    String path = directory.text;
    long nanos = Errors.nanos("the period", period);
    Callbacks progress = Callbacks.ofListener(options.progress);
    long handle =
        Operation.cut(
            runtime,
            op ->
                NativeCheckpoints.checkpointEvery(
                    op.caller, scope.scopeHandle, path, nanos, options.numbers, progress));
    PeriodicCheckpoints periodic = new PeriodicCheckpoints(handle);
    Resource.of(periodic, runtime, PeriodicCheckpoints.HANDLE, handle);
    return periodic;
  }

  ShutdownCheckpoint checkpointOnShutdown(
      Location directory, Duration limit, CheckpointOptions options) {
    String path = directory.text;
    long nanos = Errors.nanos("the limit", limit);
    Callbacks progress = Callbacks.ofListener(options.progress);
    long handle =
        Operation.cut(
            runtime,
            op ->
                NativeCheckpoints.armFinal(
                    op.caller, scope.scopeHandle, path, nanos, options.numbers, progress));
    ShutdownCheckpoint armed = new ShutdownCheckpoint(runtime, handle);
    runtime.finals.addHook();
    return armed;
  }

  void export(Location file, CheckpointOptions options) {
    String path = file.text;
    Callbacks progress = Callbacks.ofListener(options.progress);
    Operation.runCut(
        runtime,
        op ->
            NativeCheckpoints.export(
                op.caller, op, scope.scopeHandle, path, options.numbers, progress));
  }

  Optional<RestoreResult> restore(Location directory, RestoreOptions options, boolean required) {
    String path = directory.text;
    Callbacks progress = Callbacks.ofListener(options.progress);
    return Operation.cut(
        runtime,
        op ->
            Optional.ofNullable(
                    NativeCheckpoints.restore(
                        op.caller,
                        op,
                        scope.scopeHandle,
                        path,
                        options.numbers,
                        progress,
                        required))
                .map(RestoreResult::new));
  }

  long[] load(Location model, int device, LoadOptions options) {
    String path = model.text;
    Callbacks progress = Callbacks.ofListener(options.progress);
    return Operation.cut(
        runtime,
        op ->
            NativeCheckpoints.load(
                op.caller,
                op,
                scope.scopeHandle,
                path,
                device,
                options.tensors,
                options.numbers,
                progress));
  }
}
