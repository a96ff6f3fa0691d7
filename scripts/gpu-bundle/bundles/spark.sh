# Spark, and that module's tests.

java_modules=(spark)
extra_jdk_modules=java.desktop,java.security.jgss,jdk.incubator.vector,jdk.security.auth

# Executors have Spark and JUnit installed, and fetch this project's jars from the driver.
stage() {
  stage_framework
  mkdir -p $stage/spark/jars
  find $stage/lib -type f ! -name 'ctxpool-*' -exec mv -t $stage/spark/jars {} +
  touch $stage/spark/RELEASE
}

set_up() {
  export SPARK_HOME=$home/spark
  java+=(-cp "$home/lib/*:$SPARK_HOME/jars/*" "-Dtest.submitted=$(printf '%s\n' "$home"/lib/*.jar | paste -sd,)")
}

run_all() { run_junit; }
