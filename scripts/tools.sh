# Finds or installs Gradle, JDKs and Python packages. Sourced by scripts that have set $root.
# What it installs goes to a cache that all of a user's checkouts share.

cache=${RUN_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/ctxpool}

say() { echo "ctxpool: $*" >&2; }

die() {
  say "$@"
  exit 1
}

# missing TOOL CONSEQUENCE
missing() {
  [[ -z ${CI:-} ]] || die "CI needs $1"
  say "there is no $1, so $2"
}

has() { type -P "$1" >/dev/null; }

has cargo || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
has cargo || die "cargo is not on the PATH. Install Rust from https://rustup.rs"

default_java() { echo "${JAVA_HOME:+$JAVA_HOME/bin/}java"; }

has "$(default_java)" || die "no Java found. Install JDK 17 or later, or set JAVA_HOME"

# cached NAME INSTALLER ARGS...: runs `INSTALLER FOLDER ARGS...` unless it has succeeded before,
# and prints the folder.
cached() {
  local folder=$cache/$1 installer=$2
  shift 2
  mkdir -p "$cache"
  (
    flock 9
    [[ -e $folder/.complete ]] && exit
    rm -rf "$folder"
    "$installer" "$folder" "$@" >&2 9>&- && touch "$folder/.complete"
  ) 9>"$folder.lock" && echo "$folder"
}

# from_conda FOLDER ARGS...
from_conda() {
  local client
  for client in micromamba mamba conda; do
    has $client || continue
    say "installing ${*: -1} from conda-forge"
    $client create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
    return
  done
  say "cannot install ${*: -1}: micromamba, mamba and conda are all missing"
  return 1
}

# find_jdk VERSION: prints the home of an installed JDK of that major version.
find_jdk() {
  local home
  for home in "${JAVA_HOME:-}" "$(dirname "$(readlink -f "$(type -P java)")")/.." /usr/lib/jvm/* \
    /usr/java/* "$HOME"/.sdkman/candidates/java/* "$HOME"/.jdks/* "$cache/jdk-$1/lib/jvm"; do
    if [[ -x $home/bin/javac ]] && grep -Eqs "^JAVA_VERSION=\"$1[.\"]" "$home/release"; then
      readlink -f "$home"
      return
    fi
  done
  return 1
}

# jdk VERSION: the same, but installs the JDK if need be.
jdk() {
  find_jdk "$1" || { cached "jdk-$1" from_conda "openjdk=$1" >/dev/null && find_jdk "$1"; }
}

# jdk_tool NAME: prints its path in JDK 17, or else in the default JDK.
jdk_tool() {
  local home
  home=$(find_jdk 17) || home=${JAVA_HOME:-}
  echo "${home:+$home/bin/}$1"
}

gradle_on_path() {
  has gradle || return 1
  # Starting Gradle to ask for its version takes a second, so look at its files first.
  compgen -G "$(dirname "$(readlink -f "$(type -P gradle)")")/../lib/gradle-launcher-9.*" >/dev/null ||
    [[ $(gradle --version 2>/dev/null) == *"Gradle 9."* ]]
}

# Prints the command for Gradle 9: from the PATH, else the wrapper, else conda-forge.
find_gradle() {
  if gradle_on_path; then
    type -P gradle
    return
  fi
  local version downloads folder
  version=$(sed -n 's/^distributionUrl=.*gradle-\(.*\)-bin.zip/\1/p' "$root/gradle/wrapper/gradle-wrapper.properties")
  downloads=${GRADLE_USER_HOME:-$HOME/.gradle}/wrapper/dists/gradle-$version-bin
  # Offline, the wrapper gives up after the networkTimeout in its properties.
  if compgen -G "$downloads/*/*/bin/gradle" >/dev/null && compgen -G "$downloads/*/*.ok" >/dev/null ||
    "$root/gradlew" --version &>/dev/null; then
    echo "$root/gradlew"
    return
  fi
  say "the wrapper cannot download Gradle $version"
  folder=$(cached "gradle-$version" from_conda --no-deps "gradle=$version") ||
    die "put Gradle 9 on the PATH, or install micromamba"

  # Hand it to the wrapper, which has made a folder for its download, so that ./gradlew works too.
  local download
  for download in "$downloads"/*/; do
    ln -sfn "$folder/share/gradle-$version" "$download" 2>/dev/null &&
      touch "$download/gradle-$version-bin.zip.ok"
  done
  echo "$folder/bin/gradle"
}

run_gradle() {
  local gradle flags=(--project-dir "$root") homes
  gradle=$(find_gradle) || return
  homes=$({ find_jdk 17; find_jdk 25; true; } | paste -sd,) || true
  flags+=("-Dorg.gradle.java.installations.paths=$homes")
  [[ -z ${CI:-} ]] || flags+=(--no-daemon --console=plain)
  "$gradle" "${flags[@]}" "$@"
}

# Prints the command for grpcurl: from the PATH, else conda-forge.
find_grpcurl() {
  local folder
  type -P grpcurl || { folder=$(cached grpcurl-1.9 from_conda "grpcurl=1.9") && echo "$folder/bin/grpcurl"; }
}

# Prints the command for MinIO, an S3 server, from conda-forge.
find_minio() {
  local folder
  folder=$(cached minio-2025 from_conda "minio-server=2025") && echo "$folder/bin/minio"
}

# Prints the command for Maven: from the PATH, else conda-forge.
find_maven() {
  local folder
  type -P mvn || { folder=$(cached maven-3 from_conda --no-deps "maven=3") && echo "$folder/bin/mvn"; }
}

make_venv() {
  say "installing Python packages"
  python3 -m venv "$1" && "$1/bin/pip" install --quiet --requirement "$2"
}

# Prints the folder of a virtual environment with the linters and the packages that tests use.
python_venv() {
  local requirements=$root/scripts/python/requirements.txt key
  has python3 || die "python3 is not on the PATH. The checks need Python 3.10 or later"
  key=$({ python3 --version; cat "$requirements"; } | cksum | cut -d' ' -f1)
  cached "python-$key" make_venv "$requirements"
}
