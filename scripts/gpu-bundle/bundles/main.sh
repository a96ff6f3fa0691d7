# The Rust tests, the Java modules that need no large framework, the benchmarks, and what users install.

java_modules=(core examples bench javacpp micrometer)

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

stage() {
  mkdir $stage/{bin,tests}
  stage_rust
  stage_java
  cp -r java/bench/peers $stage/
  run_gradle --quiet dist
  cp -r build/dist $stage/
}

set_up() { java+=("-Dbench.peers=$home/peers"); }

rust_flags() { [[ ${CTXPOOL_BACKEND,,} != cuda ]] || echo --include-ignored; }

run_rust() {
  step rust 120 bash -c '
    status=0
    for tests in "$0"/*; do echo "# ${tests##*/}"; "$tests" "$@" || status=$?; done
    exit $status' "$home/tests" $(rust_flags) "$@"
}

run_sanitizer() {
  # Tests provoke driver errors on purpose, so only memory errors count.
  step sanitizer 120 bash -c '
    status=0 found=
    for tests in "$0"/*; do
      [[ $("$tests" --list "$@") == *": test"* ]] || continue
      found=1
      compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 99 "$tests" "$@" || status=$?
    done
    [[ $found ]] || { echo "No test matches: $*"; exit 1; }
    exit $status' "$home/tests" $(rust_flags) "${@:-::cuda::}"
}

run_demo() { step demo 120 "${java[@]}" io.ctxpool.examples.Demo "$@"; }

run_packaged() {
  local examples=("$home"/lib/ctxpool-examples-*[0-9].jar)
  LD_LIBRARY_PATH=$other_libraries step packaged 120 bash -c '"$0" doctor && "$@"' "$home/dist/ctxpool" \
    java --enable-native-access=ALL-UNNAMED -cp "$home/dist/ctxpool.jar:$examples" io.ctxpool.examples.Demo
}

run_bench() { step bench 480 "${java[@]}" io.ctxpool.bench.Main "$@"; }

run_all() {
  run_junit
  run_rust
  run_sanitizer
  run_demo
  run_packaged
  run_bench
}
