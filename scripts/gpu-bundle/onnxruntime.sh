# Sourced by the ONNX Runtime bundle's `run`. Sets the tests up as java/onnxruntime/build.gradle.kts does.

# ONNX Runtime's own libraries come in a folder beside the bundle.
if [[ ! -e $home/.libraries ]]; then
  extract "$bundle-libraries/libraries.tar.xz" && touch "$home/.libraries" || exit
fi
export ORT_DISABLE_TELEMETRY=1
java+=("-Donnxruntime.native.path=$home/native")
check_jni=

run_all() {
  run_junit
  run_java io.ctxpool.onnxruntime.Benchmark
}
