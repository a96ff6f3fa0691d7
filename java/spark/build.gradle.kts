import java.nio.file.Files

plugins { `java-library` }

extra["runEnvironment"] =
    mapOf("SPARK_SCALA_VERSION" to "2.13", "SPARK_LOCAL_IP" to "127.0.0.1", "SPARK_LOCAL_HOSTNAME" to "127.0.0.1")

val openedBySparkSubmit = listOf("java.lang", "java.lang.invoke", "java.io", "java.net", "java.nio", "java.util", "sun.nio.ch")

extra["runFlags"] = openedBySparkSubmit.map { "--add-opens=java.base/$it=ALL-UNNAMED" }

extra["testFlags"] =
    listOf(
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-Djunit.jupiter.testclass.order.default=org.junit.jupiter.api.ClassOrderer\$OrderAnnotation",
        // -Xcheck:jni objects to zstd-jni, which Spark would use here.
        "-Dspark.shuffle.mapStatus.compression.codec=lzf",
    )

apply(from = rootProject.file("gradle/java-module.gradle.kts"))

val example = sourceSets.create("example")

// What a Spark installation provides.
val spark4 = configurations.create("spark4")
val spark3 = configurations.create("spark3")

dependencies {
    api(project(":core"))
    compileOnly(libs.spark)

    "exampleImplementation"(sourceSets.main.get().output)
    "exampleImplementation"(project(":core"))
    "exampleImplementation"(project(":examples"))
    "exampleCompileOnly"(libs.spark)
    "exampleCompileOnly"(libs.jspecify)
    "exampleAnnotationProcessor"(libs.errorprone)
    "exampleAnnotationProcessor"(libs.nullaway)

    testImplementation(example.output)
    testImplementation(project(":examples"))
    testCompileOnly(libs.spark)

    spark4(libs.spark)
    spark3(libs.spark3)
}

// Large parts of Spark that a job of RDDs on a local file system never loads.
configurations.matching { it in setOf(spark4, spark3) || it.name.endsWith("ompileClasspath") }.configureEach {
    listOf("com.ibm.icu", "org.apache.curator", "org.apache.zookeeper", "org.rocksdb").forEach { exclude(group = it) }
    exclude(module = "netty-tcnative-boringssl-static")
}

tasks.named<JavaCompile>("compileExampleJava") {
    options.compilerArgs = tasks.compileJava.get().options.compilerArgs.toMutableList()
}

val exampleJar =
    tasks.register<Jar>("exampleJar") {
        description = "Packs the example and its data, for spark-submit."
        archiveClassifier = "example"
        dependsOn(":examples:classes")
        from(example.output)
        from(listOf("classes/java/main", "resources/main").map { rootProject.file("java/examples/build/$it") }) {
            include("**/Digits.class", "**/digits.*")
        }
    }

tasks.register<JavaExec>("example") {
    description = "Trains the digits classifier on a Spark in this JVM. Takes --args=DIRECTORY."
    classpath = example.runtimeClasspath + spark4
    mainClass = "io.ctxpool.examples.spark.SparkTraining"
    args(layout.buildDirectory.dir("digits-checkpoint").get())
    systemProperty("log4j2.configurationFile", file("src/example/log4j2.properties"))
    systemProperty("spark.master", "local[4]")
    systemProperty("spark.ui.enabled", false)
}

fun Test.runOn(spark: Configuration) {
    val libraries = configurations.testRuntimeClasspath.get()
    val home = layout.buildDirectory.dir("spark-home/$name").get().asFile
    classpath = sourceSets["test"].runtimeClasspath + spark

    // Executors have Spark and JUnit installed, and fetch this project's jars as from --jars.
    val installed = spark + libraries.filter { !it.name.startsWith("ctxpool") }
    val submitted =
        files(tasks.jar, exampleJar, tasks.named("testJar"), libraries.filter { it.name.startsWith("ctxpool") })
    dependsOn(submitted, libraries)
    jvmArgumentProviders.add(CommandLineArgumentProvider { listOf("-Dtest.submitted=" + submitted.joinToString(",")) })
    doFirst {
        home.deleteRecursively()
        home.resolve("jars").mkdirs()
        home.resolve("RELEASE").createNewFile()
        installed.filter { it.isFile }.distinctBy { it.name }.forEach {
            Files.createSymbolicLink(home.resolve("jars/${it.name}").toPath(), it.toPath())
        }
    }
    environment("SPARK_HOME", home)
}

tasks.test { runOn(spark4) }

tasks.register<Test>("spark3Test") {
    description = "Runs the same classes and tests on Spark 3.5 and Scala 2.12."
    useJUnitPlatform()
    runOn(spark3)
    environment("SPARK_SCALA_VERSION", "2.12")
}

tasks.named<Sync>("bundleJars") { from(exampleJar, spark4) }
