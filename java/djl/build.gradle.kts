plugins { `java-library` }

// Offline, DJL downloads no engine and sends no telemetry. It unpacks the engine from the jars below.
extra["runEnvironment"] =
    mapOf(
        "DJL_OFFLINE" to "true",
        "OPT_OUT_TRACKING" to "true",
        "DJL_CACHE_DIR" to layout.buildDirectory.dir("djl-cache").get(),
        "OMP_NUM_THREADS" to "1",
    )

// The engine's own JNI code draws warnings as it loads, and this module has none.
extra["checkJni"] = false

apply(from = rootProject.file("gradle/java-module.gradle.kts"))

apply(from = rootProject.file("gradle/example.gradle.kts"))

val platform = "linux-" + System.getProperty("os.arch").replace("amd64", "x86_64")

val mxnet = configurations.create("mxnet") { isTransitive = false }

dependencies {
    api(project(":core"))
    api(libs.djl.api)
    compileOnly(libs.djl.pytorch.engine)
    testImplementation(libs.djl.pytorch.engine)
    testRuntimeOnly(libs.djl.pytorch.jni)
    testRuntimeOnly(variantOf(libs.djl.pytorch.native) { classifier(platform) })
    testRuntimeOnly(libs.slf4j.nop)
    mxnet(libs.djl.mxnet.engine)
    mxnet(variantOf(libs.djl.mxnet.native) { classifier(platform) })
}

// The GPU bundle has no room for libtorch, and uses the host's.
tasks.named<Sync>("bundleJars") { exclude("pytorch-native-*", "pytorch-jni-*") }

val otherEngineTest =
    tasks.register<Test>("otherEngineTest") {
        description = "Runs the tests of copies and of the listener on MXNet, with no PyTorch on the class path."
        classpath = sourceSets["test"].runtimeClasspath.filter { !it.name.startsWith("pytorch-") } + mxnet
        useJUnitPlatform()
        include("**/DjlBuffersTest.class", "**/CheckpointListenerTest.class")
        mustRunAfter("test")
    }

tasks.named("check") { dependsOn(otherEngineTest) }

tasks.named<JavaExec>("example") { mainClass = "io.ctxpool.djl.example.Rings" }

tasks.register<JavaExec>("benchmark") {
    description = "Times a training step and a checkpoint against plain DJL. Arguments go in --args."
    mainClass = "io.ctxpool.djl.bench.TrainingBenchmark"
    classpath = sourceSets["test"].runtimeClasspath
}
