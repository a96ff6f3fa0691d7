#!/usr/bin/env bash
# Follows docs/tutorial.md in a temporary folder. Each block marked `file=PATH` is written there, and
# the commands of the `console` blocks must print what the page shows.
set -euo pipefail

root=$(readlink -f "$(dirname "$(readlink -f "$0")")/..")
source "$root/scripts/tools.sh"

export RUN_PROFILE=${RUN_PROFILE:-dev}
page=$root/docs/tutorial.md
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# blocks PAGE INFO: prints the blocks whose opening fence is followed by exactly that text.
blocks() { awk -v fence="\`\`\`$2" '/^```/ { inside = $0 == fence; next } inside' "$1"; }

write_project() {
  local info
  mkdir -p src/main/java
  sed -n 's/^```\(.* file=.*\)/\1/p' "$page" | while read -r info; do
    blocks "$page" "$info" >"${info#* file=}"
  done
  blocks "$root/README.md" java >src/main/java/Embed.java
  cp "$root/tests/consumers/gradle/gradle.properties" .
  "$root/scripts/models.sh" models
}

run_gradle --quiet "-Dmaven.repo.local=$work/repository" {:core,:onnxruntime}:publishToMavenLocal
mkdir "$work/project"
cd "$work/project"
write_project

# The page's commands call these two. Every file is there from the start, so one build serves them all.
real_gradle=$(find_gradle)
gradle() { [[ -d build/install ]] || "$real_gradle" --no-daemon "-Dmaven.repo.local=$work/repository" "$@" >&2; }
java() { timeout 120 "$(default_java)" "$@"; }

export DJL_CACHE_DIR=$work/djl-cache
blocks "$page" console >expected.txt
mapfile -t commands < <(sed -n 's/^\$ //p' expected.txt)
((${#commands[@]})) || die "the tutorial has no commands"
for line in "${commands[@]}"; do
  echo "\$ $line"
  eval "$line" || echo "(exit status $?)"
done >actual.txt
diff -u expected.txt actual.txt || die "the tutorial's programs do not print what docs/tutorial.md shows"
say "the tutorial's programs ran"
