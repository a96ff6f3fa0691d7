# The ONNX Runtime module's tests and benchmark. ONNX Runtime's own libraries go in a folder beside the bundle.
#
# Maven's onnxruntime_gpu links CUDA 12, and the wheel of the same version CUDA 13. The bundle is for a host with CUDA 13,
# so it takes the classes and the JNI library from the jar, and the rest from the wheel.

java_modules=(onnxruntime)

# pack_onnxruntime FOLDER VERSION ARCHITECTURE
pack_onnxruntime() {
  say "packing ONNX Runtime $2 for sm_$3"
  local libraries=$1/wheel/onnxruntime/capi
  "$(python_venv)/bin/pip" install --quiet --no-deps --no-compile --only-binary=:all: --python-version 3.12 \
    --platform manylinux_2_28_x86_64 --target "$1/wheel" "onnxruntime-gpu==$2" &&
    python3 scripts/gpu-bundle/trim_fatbin.py "$libraries/libonnxruntime_providers_cuda.so" "$3" &&
    mkdir "$1/native" &&
    mv "$libraries"/libonnxruntime_providers_{cuda,shared}.so "$1/native" &&
    mv "$libraries/libonnxruntime.so.$2" "$1/native/libonnxruntime.so" &&
    tar -C "$1" -c native | xz -6 -T0 >"$1/libraries.tar.xz" &&
    rm -r "$1/wheel" "$1/native"
}

stage() {
  local jar version architecture=${RUN_GPU_ARCHITECTURE:-90} packed
  stage_framework
  jar=$(echo "$stage"/lib/onnxruntime_gpu-*.jar)
  version=$(basename "${jar##*-}" .jar)
  python3 -c 'import sys, zipfile; sys.stdout.buffer.write(zipfile.ZipFile(sys.argv[1]).read(sys.argv[2]))' \
    "$jar" ai/onnxruntime/native/linux-x64/libonnxruntime4j_jni.so >"$stage/native/libonnxruntime4j_jni.so"
  packed=$(cached "onnxruntime-$version-sm$architecture" pack_onnxruntime "$version" "$architecture")
  mkdir -p "$bundle-libraries"
  cp "$packed/libraries.tar.xz" "$bundle-libraries/"
  say "$bundle-libraries goes to the GPU host too, beside the bundle"
}

set_up() {
  if [[ ! -e $home/.libraries ]]; then
    extract "$bundle-libraries/libraries.tar.xz" && touch "$home/.libraries" || exit
  fi
  java+=("-Donnxruntime.native.path=$home/native")
}

run_all() {
  run_junit
  run_java io.ctxpool.onnxruntime.Benchmark
}
