# The DJL module's tests and benchmarks. There is no room for libtorch, so the GPU host builds DJL's JNI library against
# that of its Python. It needs that Python's torch, and g++ or the compiler in CXX.

java_modules=(djl)

# Takes the JNI library's sources from the checkout in DJL_SOURCES.
stage() {
  local version native bindings
  version=$(sed -n 's/^djl = "\(.*\)"/\1/p' gradle/libs.versions.toml)
  [[ -n ${DJL_SOURCES:-} ]] ||
    die "set DJL_SOURCES to a checkout of https://github.com/deepjavalibrary/djl at the tag v$version"
  native=$DJL_SOURCES/engines/pytorch/pytorch-native/src/main/native
  bindings=$DJL_SOURCES/engines/pytorch/pytorch-engine/src/main/java/ai/djl/pytorch/jni/PyTorchLibrary.java
  [[ -d $native && -f $bindings && -d $DJL_SOURCES/api/src/main/native ]] ||
    die "DJL_SOURCES is $DJL_SOURCES, which lacks DJL's api and engines/pytorch"
  grep -qsx "djl = \"$version\"" "$DJL_SOURCES/gradle/libs.versions.toml" ||
    die "DJL_SOURCES is $DJL_SOURCES, which is not DJL $version: check out the tag v$version"

  stage_framework

  local jni=$stage/djl-jni
  mkdir -p "$jni/include"
  cp "$native"/*.{cc,h} "$jni/"
  cp -r "$DJL_SOURCES/api/src/main/native/djl" "$jdk_home"/include/{jni.h,linux/jni_md.h} "$jni/include/"
  "$jdk_home/bin/javac" -h "$jni/include" -d "$jni/classes" "$bindings"
  rm -r "$jni/classes"
  echo "$version" >"$jni/version"
}

# DJL's published JNI library suits one version of libtorch only.
build_djl_jni() (
  cd "$home/djl-jni" && mkdir -p "${djl_jni%/*}" || exit
  # Without --all, nproc would answer with OMP_NUM_THREADS.
  ls -S ./*.cc | xargs -P "$(nproc --all)" -n 1 ${CXX:-g++} -std=c++17 -O1 -w -fPIC -c \
    -Iinclude "-I$torch/include" "-I$torch/include/torch/csrc/api/include" &&
    ${CXX:-g++} -shared ./*.o -o built.so "-L$torch/lib" -ltorch -ltorch_cpu -lc10 "-Wl,-rpath,$torch/lib" &&
    mv built.so "$djl_jni"
)

set_up() {
  local torch djl_jni folder
  torch=$("$RUN_PYTHON" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])' 2>/dev/null)
  if [[ ! -f $torch/lib/libtorch.so ]]; then
    echo "This bundle needs PyTorch, and $RUN_PYTHON has none. Set RUN_PYTHON to a Python that has." >&2
    exit 1
  fi

  # The version and the flavour only name the folder where DJL looks for its JNI library. With any flavour,
  # libtorch.so brings in its own CUDA half.
  export PYTORCH_LIBRARY_PATH=$torch/lib PYTORCH_VERSION=2.7.1 PYTORCH_FLAVOR=cpu
  djl_jni=$DJL_CACHE_DIR/pytorch/$PYTORCH_VERSION-$PYTORCH_FLAVOR-linux-$(uname -m)/$(<"$home/djl-jni/version")-libdjl_torch.so

  # PyTorch and ctxpool share one cuBLAS, which must be the one that PyTorch came with.
  for folder in "$torch"/../nvidia/cu[0-9][0-9]/lib; do
    [[ ! -d $folder ]] || LD_LIBRARY_PATH=$folder:$LD_LIBRARY_PATH
  done

  if [[ ! -f $djl_jni ]]; then
    echo "== building DJL's JNI library for $torch"
    if ! build_djl_jni &>"$logs/djl-jni.log"; then
      tail -20 "$logs/djl-jni.log" >&2
      exit 1
    fi
    echo "built after $SECONDS s"
  fi
}

run_all() {
  run_junit
  run_java io.ctxpool.djl.bench.TrainingBenchmark
  run_java io.ctxpool.djl.bench.OverlapBenchmark
}
