#!/usr/bin/env bash
# `./run format`, `lint`, `test` and `api`. Every step runs even after one has failed.
set -uo pipefail

root=$(dirname "$(readlink -f "$0")")/..
root=$(readlink -f "$root")
source "$root/scripts/tools.sh"
cd "$root" || exit

logs=build/logs
rm -rf $logs
mkdir -p $logs
failed_steps=()

# step NAME COMMAND...
step() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  "$@" 2>&1 | tee "$logs/$name.log" || failed_steps+=("$name")
  echo "== $name took $((SECONDS - start)) s"
}

# python_tool TOOL ARGS...: runs it on every Python file, if there are any.
python_tool() {
  local files venv
  mapfile -t files < <(find . \( -name target -o -name build -o -name '.?*' \) -prune -o -name '*.py' -print)
  ((${#files[@]})) || return 0
  venv=$(python_venv) && "$venv/bin/$1" "${@:2}" "${files[@]}"
}

ruff() { python_tool ruff "$@" --no-cache --config scripts/python/ruff.toml; }

rust_tool() {
  cargo "$1" --version &>/dev/null || rustup component add "${1/fmt/rustfmt}"
  cargo "$@"
}

lint_rust_and_python() {
  step rustfmt rust_tool fmt --check
  step ruff-format ruff format --check
  step ruff ruff check
  step mypy python_tool mypy --config-file scripts/python/mypy.ini
  step ptx python3 src/backend/cuda/make_ptx.py --check
}

# public_api record|check, after Gradle's writeApiClassPath.
public_api() {
  local target
  RUSTDOCFLAGS="--deny warnings" cargo doc --quiet --locked --all-features --no-deps || return
  target=$(cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
  python3 scripts/api.py "$1" "$(jdk_tool javap)" "$target/doc/ctxpool"
}

check_jni_and_docs() {
  step jni-signatures python3 scripts/check_jni.py "$(jdk_tool javap)"
  step chart python3 scripts/chart.py --check
  step doc-examples python3 scripts/doc_examples.py "$(jdk_tool javac)"
}

# Gradle checks the test JVMs' own logs. This also covers a JVM started without their flags.
no_jni_warnings() {
  ! grep -rsFf scripts/jni-warnings.txt $logs/junit.log java/*/build/test-results --include='*.log' --include='*.xml'
}

# Prints the numbers of passed, failed and skipped tests, from Cargo's log and JUnit's reports.
count_tests() {
  cat $logs/cargo-test.log java/*/build/test-results/*/*.xml 2>/dev/null | awk '
    function attribute(name) {
      return match($0, " " name "=\"") ? substr($0, RSTART + RLENGTH) + 0 : 0
    }
    /^test result: / { passed += $4; failed += $6; skipped += $8 }
    /^<testsuite / {
      bad = attribute("failures") + attribute("errors")
      passed += attribute("tests") - bad - attribute("skipped")
      failed += bad
      skipped += attribute("skipped")
    }
    END { print passed + 0, failed + 0, skipped + 0 }'
}

run_tests() {
  export CTXPOOL_BACKEND=${CTXPOOL_BACKEND:-host}
  local venv gpu_tests=() tasks=(checkJavaFormat writeApiClassPath test oldestTest otherEngineTest)
  venv=$(python_venv) || die "cannot set up Python; on Debian or Ubuntu, install python3-venv"
  export RUN_PYTHON=$venv/bin/python
  [[ ${CTXPOOL_BACKEND,,} != cuda ]] || gpu_tests=(--include-ignored)

  if RUN_GRPCURL=$(find_grpcurl); then
    export RUN_GRPCURL
  else
    missing grpcurl "the tests that use it are skipped"
  fi
  if RUN_MINIO=$(find_minio); then
    export RUN_MINIO
  else
    missing MinIO "the tests of object stores are skipped"
  fi
  jdk 17 >/dev/null || missing "JDK 17" "JUnit runs on the default JDK instead"
  if jdk 25 >/dev/null; then
    tasks+=(virtualThreadTest)
  else
    missing "JDK 25" "the virtual thread tests are left out"
  fi

  # Gradle downloads and compiles while rustc leaves a core idle. The junit step reports any failure.
  run_gradle --continue testClasses writeApiClassPath &>$logs/java-compile.log &
  lint_rust_and_python
  local cargo_test=(cargo test --locked --profile "${RUN_PROFILE:-dev}" --all-features)
  step cargo-build "${cargo_test[@]}" --no-run
  wait

  rm -rf build/sample-checkpoint
  SAMPLE_CHECKPOINT=$root/build/sample-checkpoint \
    step cargo-test "${cargo_test[@]}" --no-fail-fast -- "${gpu_tests[@]}"
  step safetensors "$RUN_PYTHON" scripts/check_safetensors.py build/sample-checkpoint
  rm -rf java/*/build/test-results
  step junit run_gradle --continue "${tasks[@]}"
  step jni-warnings no_jni_warnings
  check_jni_and_docs
}

case $1 in
  format)
    step rustfmt rust_tool fmt
    step ruff-imports ruff check --select I --fix
    step ruff-format ruff format
    step google-java-format run_gradle --quiet formatJava
    ;;
  lint)
    lint_rust_and_python
    step java run_gradle --continue checkJavaFormat testClasses writeApiClassPath
    # These two compile every crate once more, so `test` leaves them out.
    step clippy rust_tool clippy --locked --all-features --all-targets -- --deny warnings
    step api public_api check
    check_jni_and_docs
    ;;
  api)
    step java run_gradle --quiet writeApiClassPath
    ((${#failed_steps[@]})) || step api public_api record
    ;;
  test)
    run_tests
    ;;
esac

((${#failed_steps[@]} == 0)) || echo "Failed steps: ${failed_steps[*]} (logs in $logs)"
if [[ $1 == test ]]; then
  read -r passed failed skipped < <(count_tests)
  # A step can fail with no failed test to show for it: a linter, the compiler or a crash.
  echo "$passed passed, $((failed > 0 ? failed : ${#failed_steps[@]})) failed, $skipped skipped"
fi
((${#failed_steps[@]} == 0))
