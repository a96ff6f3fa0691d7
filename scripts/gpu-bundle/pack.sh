#!/usr/bin/env bash
# `./run gpu-bundle`: packs the tests, the demo, the benchmarks and a JDK into build/gpu-bundle.
# `./run gpu-bundle djl|onnxruntime|spark`: packs that module's tests, its framework and a JDK into a folder beside it.
set -euo pipefail

root=$(readlink -f "$(dirname "$(readlink -f "$0")")/../..")
source "$root/scripts/tools.sh"
cd "$root"

limit_mib=55
jdk_modules=java.logging,java.management,java.naming,java.sql,jdk.jfr,jdk.management,jdk.unsupported,jdk.zipfs
case $* in
  "")
    kind=core bundle=build/gpu-bundle
    java_modules=(core examples bench javacpp micrometer)
    ;;
  djl)
    kind=djl bundle=build/gpu-bundle-djl
    java_modules=(djl)
    ;;
  onnxruntime)
    kind=onnxruntime bundle=build/gpu-bundle-onnxruntime
    java_modules=(onnxruntime)
    ;;
  spark)
    kind=spark bundle=build/gpu-bundle-spark
    java_modules=(spark)
    jdk_modules+=,java.desktop,java.security.jgss,jdk.incubator.vector,jdk.security.auth
    ;;
  *) die "there is no bundle '$*': choose djl, onnxruntime, spark, or nothing for the main one" ;;
esac
stage=$bundle-stage

# pack_jdk FOLDER JDK_HOME
pack_jdk() {
  say "packing a Java runtime from $2"
  mkdir -p "$1" &&
    "$2/bin/jlink" --add-modules $jdk_modules --strip-java-debug-attributes --no-header-files \
      --no-man-pages --output "$1/jdk" &&
    tar -C "$1" -c jdk | xz -6 -T0 >"$1/jdk.tar.xz" &&
    rm -r "$1/jdk"
}

# Builds the library, the commands and the tests at once, and sorts them into bin/ and tests/.
stage_rust() {
  local message
  cargo build --profile "$RUN_PROFILE" --all-features --lib --tests \
    --message-format=json-render-diagnostics >$stage/cargo.json
  while read -r message; do
    [[ $message =~ \"executable\":\"([^\"]+)\" ]] || continue
    local file=${BASH_REMATCH[1]}
    if [[ $message =~ \"profile\":\{[^}]*\"test\":true ]]; then
      [[ $message =~ \"kind\":\[\"([a-z]+)\"[^}]*\"name\":\"([^\"]+)\" ]]
      cp "$file" "$stage/tests/${BASH_REMATCH[2]}-${BASH_REMATCH[1]}"
    else
      cp "$file" $stage/bin/
    fi
  done <$stage/cargo.json
  cp "$(grep -o '[^"]*/libctxpool\.so' $stage/cargo.json | head -1)" $stage/native/
  rm $stage/cargo.json
}

stage_java() {
  run_gradle --quiet "${java_modules[@]/%/:bundleJars}"
  local module
  for module in "${java_modules[@]}"; do
    cp "java/$module/build/bundle"/*.jar $stage/lib/
  done
  printf '%s\n' "${java_modules[@]}" >$stage/modules
  python3 scripts/gpu-bundle/trim_jars.py scripts/gpu-bundle/unused.txt $stage/lib/*.jar
}

stage_core() {
  mkdir $stage/{bin,tests}
  stage_rust
  stage_java
  cp -r java/bench/peers $stage/
  run_gradle --quiet dist
  cp -r build/dist $stage/
}

stage_framework() {
  run_gradle --quiet cargoBuild
  cp build/native/development/libctxpool.so $stage/native/
  stage_java
  cp scripts/gpu-bundle/$kind.sh $stage/framework.sh
}

# Executors have Spark and JUnit installed, and fetch this project's jars from the driver.
stage_spark() {
  stage_framework
  mkdir -p $stage/spark/jars
  find $stage/lib -type f ! -name 'ctxpool-*' -exec mv -t $stage/spark/jars {} +
  touch $stage/spark/RELEASE
  cp java/spark/build/bundle/test.flags $stage/spark/
}

home=$(jdk 25) || die "the bundle needs JDK 25"
key=$({ echo $jdk_modules; cat "$home/release"; } | cksum | cut -d' ' -f1)
runtime=$(cached "bundle-jdk-$key" pack_jdk "$home") ||
  die "jlink failed on $home. Set JAVA_HOME to a JDK 25 that it can link from, such as Temurin"

rm -rf $bundle $stage
mkdir -p $bundle $stage/{lib,native}
[[ ! -e scripts/gpu-bundle/stage-$kind.sh ]] || source scripts/gpu-bundle/stage-$kind.sh
stage_$kind
cp scripts/jni-warnings.txt $stage/
{ git describe --always --dirty 2>/dev/null || true; echo "$RUN_PROFILE profile"; } | paste -sd' ' >$stage/version

tar -C $stage -c . | xz -6 -T0 >$bundle/ctxpool.tar.xz
cp "$runtime/jdk.tar.xz" scripts/gpu-bundle/run $bundle/
rm -r $stage

size_mib=$(du -sm --apparent-size $bundle | cut -f1)
((size_mib <= limit_mib)) || die "$bundle takes $size_mib MiB, over its limit of $limit_mib MiB"
echo "$bundle: $size_mib MiB. Copy it to the GPU host and run: bash ${bundle##*/}/run all"
