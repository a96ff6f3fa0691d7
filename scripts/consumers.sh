#!/usr/bin/env bash
# `./run consumers [gradle] [maven] [rust] [tutorial] [compatibility]`: projects outside the checkout depend on ctxpool,
# as the manual says to. The programs of the first three print 160.
set -euo pipefail

root=$(readlink -f "$(dirname "$(readlink -f "$0")")/..")
source "$root/scripts/tools.sh"

# The release whose examples must still work.
release=f4790631e5c9550b61a420cf02b459ef2eea2141

# The programs use their frameworks' CPU builds.
export RUN_PROFILE=${RUN_PROFILE:-dev} CTXPOOL_BACKEND=host
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$root/tests/consumers/." "$work"
repository=$work/repository
published=$repository/io/ctxpool
properties=("maven.repo.local=$repository" "ctxpool.version=$version" "platform=linux-$(uname -m)")

# example LANGUAGE [START]: prints the first example of installing.md in that language, or the first that starts so.
example() {
  awk -v fence="^\`\`\`$1" -v start="^${2:-}" '
    inside && /^```$/ { exit }
    opened && $0 ~ start { inside = 1 }
    inside { print }
    { opened = $0 ~ fence }' "$root/docs/installing.md"
}

# expect PATTERN COMMAND...: it must succeed, print what matches, and draw no warning from the JVM.
expect() {
  local output
  output=$("${@:2}" 2>errors.txt) && [[ ${output%.0} == $1 ]] && ! grep -q WARNING errors.txt ||
    die "this should print $1 and no warning: ${*:2}"$'\n'"$output"$'\n'"$(<errors.txt)"
}

# java_for MODULE ARGS...: runs a JVM with the settings that the module's framework needs.
java_for() (
  home=$work
  source "$root/java/$1/build/settings.sh"
  "$(jdk_tool java)" "${run_flags[@]}" "${@:2}"
)

# Core's program is the manual's own.
write_core_program() {
  mkdir -p "$work/programs/core/hello"
  cat >"$work/programs/core/hello/Hello.java" <<END
package hello;

import io.ctxpool.*;
import java.nio.file.Path;

public class Hello {
  public static void main(String[] args) {
$(example java)
  }
}
END
  example java module >"$work/programs/core/module-info.java"
}

publish() {
  [[ ! -d $published ]] || return 0
  run_gradle --quiet "-Dmaven.repo.local=$repository" publishToMavenLocal writeSettings
  write_core_program
  mapfile -t modules < <(ls "$published" | sed 's/^ctxpool-//')
  local module suffix
  for module in "${modules[@]}"; do
    [[ -d $work/programs/$module ]] || die "$module has no program in tests/consumers/programs"
    for suffix in .pom .jar -sources.jar -javadoc.jar; do
      [[ -s $published/ctxpool-$module/$version/ctxpool-$module-$version$suffix ]] || die "$module has no $suffix"
    done
  done
}

# Core's program carries on from its last run, so it prints 160 more each time.
run_core_program() {
  local major home sum=0 path
  path=$(<core.path)
  for major in 17 25; do
    home=$(jdk $major) || { missing "JDK $major" "core's program does not run on it" && continue; }
    expect $((sum += 160)) "$home/bin/java" --enable-native-access=ALL-UNNAMED -cp "$path" hello.Hello
    expect $((sum += 160)) "$home/bin/java" --enable-native-access=io.ctxpool -p "$path" -m hello/hello.Hello
    say "${PWD##*/}: core ran on JDK $major, on the class path and the module path"
  done
}

# The build has written each program's class path to MODULE.path.
run_programs() {
  run_core_program
  local module
  for module in "${modules[@]}"; do
    [[ $module != core ]] || continue
    expect 160 java_for "$module" -cp "$(<"$module.path")" hello.Hello
    say "${PWD##*/}: $module ran"
  done
}

build_with_gradle() {
  publish
  cd "$work/gradle"
  [[ -e core.path ]] || "$(find_gradle)" --quiet --no-daemon "${properties[@]/#/-D}" writePaths
}

consume_gradle() {
  build_with_gradle
  run_programs
}

consume_maven() {
  publish
  cd "$work/maven"
  local module
  for module in "${modules[@]}"; do
    "$(find_maven)" --quiet --batch-mode "${properties[@]/#/-D}" "-Dmodule=$module" compiler:compile exec:exec
  done
  run_programs
}

# Cargo clones the last commit, so this does not see uncommitted changes.
consume_rust() {
  cd "$work/rust"
  mkdir src
  example rust >src/main.rs
  cargo add --quiet ctxpool --git "file://$root" --rev "$(git -C "$root" rev-parse HEAD)" --no-default-features
  cargo build --quiet --target-dir target
  expect 160 target/debug/hello
  expect 320 target/debug/hello
  say "rust: the example ran"
}

consume_tutorial() { "$root/scripts/tutorial.sh"; }

consume_compatibility() {
  if ! git -C "$root" cat-file -e $release 2>/dev/null; then
    say "compatibility: SKIPPED, since this clone lacks the commit ${release:0:7}. Try git fetch --unshallow"
    return
  fi
  build_with_gradle
  mkdir "$work/release"
  cd "$work/release"
  git -C "$root" archive $release | tar -x

  local path
  path=$(<"$work/gradle/all.path")
  "$(jdk_tool javac)" -proc:none -encoding UTF-8 --release 17 -cp "$path" -d classes \
    $(find java/examples/src/main java/*/src/example -name '*.java')
  # The release's own script compiles the examples in its manual, against the jars that this file lists.
  mkdir java/core/build
  echo -n "$path" >java/core/build/api-classpath.txt
  python3 scripts/doc_examples.py "$(jdk_tool javac)"

  path=classes:java/examples/src/main/resources:$path
  expect '*ok *bit-identical*' java_for core -cp "$path" io.ctxpool.examples.Demo
  expect '*ctxpool.pool.acquired*' java_for micrometer -cp "$path" io.ctxpool.micrometer.example.PrintMeters meters
  expect '*resumedAt=0,*' java_for djl -cp "$path" io.ctxpool.djl.example.Rings rings 1
  expect '*resumedAt=8,*' java_for djl -cp "$path" io.ctxpool.djl.example.Rings rings 2
  expect '*held-out accuracy: 9*' java_for spark -cp "$path" '-Dspark.master=local[4]' -Dspark.ui.enabled=false \
    io.ctxpool.examples.spark.SparkTraining digits
  say "compatibility: the examples of ${release:0:7} compiled, and all ran but JavaCPP's, which needs a GPU"
}

(($#)) || set -- gradle maven rust tutorial compatibility
for project; do
  [[ $(type -t "consume_$project") == function ]] ||
    die "there is no consumer '$project': choose gradle, maven, rust, tutorial or compatibility"
done
for project; do
  "consume_$project"
done
