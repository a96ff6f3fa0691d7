#!/usr/bin/env bash
# `./run gpu-bundle [KIND]`: packs tests, their jars and a Java runtime into build/gpu-bundle[-KIND].
#
# Each bundle is one file, bundles/KIND.sh, which this script and the bundle's `run` both source. It defines:
#
#   java_modules       the modules whose jars and tests it has. The first gives the JVM's settings
#   extra_jdk_modules  what its Java runtime needs beyond the usual, if anything
#   stage              here, fills the folder $stage. For a framework, stage_framework adds the library and the jars
#   set_up             on the GPU host, prepares $home, where that folder is unpacked, and adds to the command $java
#   run_COMMAND        on the GPU host, its commands beyond junit and java. It must have run_all
set -euo pipefail

root=$(readlink -f "$(dirname "$(readlink -f "$0")")/../..")
source "$root/scripts/tools.sh"
cd "$root"

definition=scripts/gpu-bundle/bundles/${*:-main}.sh
[[ -f $definition ]] || die "there is no bundle '$*': choose djl, onnxruntime, spark, or nothing for the main one"
source "$definition"

limit_mib=55
jdk_modules=java.logging,java.management,java.naming,java.sql,jdk.jfr,jdk.management,jdk.unsupported,jdk.zipfs
jdk_modules+=${extra_jdk_modules:+,$extra_jdk_modules}
bundle=build/gpu-bundle${1:+-$1}
stage=$bundle-stage

# pack_jdk FOLDER JDK_HOME
pack_jdk() {
  # Spark needs java.desktop only for java.beans.
  local graphics='regex:.*/lib(awt_xawt|fontmanager|freetype|javajpeg|lcms|mlib_image|splashscreen)\.so'
  say "packing a Java runtime from $2"
  mkdir -p "$1" &&
    "$2/bin/jlink" --add-modules $jdk_modules --strip-java-debug-attributes --no-header-files \
      --no-man-pages --exclude-files "$graphics" --output "$1/jdk" &&
    tar -C "$1" -c jdk | xz -6 -T0 >"$1/jdk.tar.xz" &&
    rm -r "$1/jdk"
}

stage_java() {
  run_gradle --quiet "${java_modules[@]/%/:bundleJars}"
  local module
  for module in "${java_modules[@]}"; do
    cp "java/$module/build/bundle"/*.jar $stage/lib/
  done
  cp "java/${java_modules[0]}/build/settings.sh" $stage/
  python3 scripts/gpu-bundle/trim_jars.py scripts/gpu-bundle/unused.txt $stage/lib/*.jar
}

stage_framework() {
  run_gradle --quiet cargoBuild
  cp build/native/development/libctxpool.so $stage/native/
  stage_java
}

jdk_home=$(jdk 25) || die "the bundle needs JDK 25"
key=$({ echo $jdk_modules; declare -f pack_jdk; cat "$jdk_home/release"; } | cksum | cut -d' ' -f1)
runtime=$(cached "bundle-jdk-$key" pack_jdk "$jdk_home") ||
  die "jlink failed on $jdk_home. Set JAVA_HOME to a JDK 25 that it can link from, such as Temurin"

rm -rf $bundle $stage
mkdir -p $bundle $stage/{lib,native}
stage
cp "$definition" $stage/definition.sh
cp scripts/jni-warnings.txt $stage/
{ git describe --always --dirty 2>/dev/null || true; echo "$RUN_PROFILE profile"; } | paste -sd' ' >$stage/version

tar -C $stage -c . | xz -6 -T0 >$bundle/ctxpool.tar.xz
cp "$runtime/jdk.tar.xz" scripts/gpu-bundle/run $bundle/
rm -r $stage

size_mib=$(du -sm --apparent-size $bundle | cut -f1)
((size_mib <= limit_mib)) || die "$bundle takes $size_mib MiB, over its limit of $limit_mib MiB"
echo "$bundle: $size_mib MiB. Copy it to the GPU host and run: bash ${bundle##*/}/run all"
