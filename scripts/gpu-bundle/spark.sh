# Sourced by the Spark bundle's `run`. Sets the tests up as java/spark/build.gradle.kts does.

export SPARK_HOME=$home/spark SPARK_SCALA_VERSION=2.13 SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=127.0.0.1
java+=(-cp "$home/lib/*:$SPARK_HOME/jars/*" "@$SPARK_HOME/test.flags")
java+=("-Dtest.submitted=$(printf '%s\n' "$home"/lib/*.jar | paste -sd,)")
