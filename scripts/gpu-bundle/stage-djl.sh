# Sourced by pack.sh. The DJL bundle has no room for libtorch, so djl.sh builds DJL's JNI library on the GPU host,
# against the libtorch of that host's Python. This stages what that build needs, from the checkout in DJL_SOURCES.

stage_djl() {
  local version java_home native bindings
  version=$(sed -n 's/^djl = "\(.*\)"/\1/p' gradle/libs.versions.toml)
  [[ -n ${DJL_SOURCES:-} ]] ||
    die "set DJL_SOURCES to a checkout of https://github.com/deepjavalibrary/djl at the tag v$version"
  native=$DJL_SOURCES/engines/pytorch/pytorch-native/src/main/native
  bindings=$DJL_SOURCES/engines/pytorch/pytorch-engine/src/main/java/ai/djl/pytorch/jni/PyTorchLibrary.java
  [[ -d $native && -f $bindings && -d $DJL_SOURCES/api/src/main/native ]] ||
    die "DJL_SOURCES is $DJL_SOURCES, which lacks DJL's api and engines/pytorch"
  grep -qsx "djl = \"$version\"" "$DJL_SOURCES/gradle/libs.versions.toml" ||
    die "DJL_SOURCES is $DJL_SOURCES, which is not DJL $version: check out the tag v$version"
  java_home=$(jdk 25) || die "the bundle needs JDK 25"

  stage_framework

  local jni=$stage/djl-jni
  mkdir -p "$jni/include"
  cp "$native"/*.{cc,h} "$jni/"
  cp -r "$DJL_SOURCES/api/src/main/native/djl" "$java_home"/include/{jni.h,linux/jni_md.h} "$jni/include/"
  "$java_home/bin/javac" -h "$jni/include" -d "$jni/classes" "$bindings"
  rm -r "$jni/classes"
  echo "$version" >"$jni/version"
}
