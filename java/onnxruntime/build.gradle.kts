plugins { `java-library` }

// Neither ONNX Runtime nor DJL's tokenizers download or report anything.
extra["runEnvironment"] =
    mapOf(
        "ORT_DISABLE_TELEMETRY" to "1",
        "DJL_OFFLINE" to "true",
        "OPT_OUT_TRACKING" to "true",
        "DJL_CACHE_DIR" to layout.buildDirectory.dir("djl-cache").get(),
        "RUST_FLAVOR" to "cpu",
    )

// Those libraries' own JNI code draws warnings.
extra["checkJni"] = false

apply(from = rootProject.file("gradle/java-module.gradle.kts"))

apply(from = rootProject.file("gradle/example.gradle.kts"))

val newest = configurations.create("newest")
val oldest = configurations.create("oldest")

// Where the GPU bundle gets the classes and the JNI library.
val gpuJar = configurations.create("gpuJar")

dependencies {
    api(project(":core"))
    implementation(libs.protobuf.java)
    // Users add the CPU or the GPU jar.
    compileOnly(libs.onnxruntime.oldest)
    testCompileOnly(libs.onnxruntime.oldest)
    testImplementation(libs.djl.tokenizers)
    testImplementation(libs.langchain4j.core)
    testRuntimeOnly(libs.slf4j.nop)
    newest(libs.onnxruntime.newest)
    oldest(libs.onnxruntime.oldest)
    gpuJar(libs.onnxruntime.gpu)
}

val models = layout.buildDirectory.dir("models").get().asFile

val downloadModels =
    tasks.register<Exec>("downloadModels") {
        description = "Links build/models to the pretrained models that the tests and the example use."
        commandLine(rootProject.file("scripts/models.sh"), models)
    }

tasks.withType<Test>().configureEach {
    dependsOn(downloadModels)
    systemProperty("models", models)
}

val oldestTest =
    tasks.register<Test>("oldestTest") {
        description = "Runs the tests on the oldest ONNX Runtime that the module claims."
        classpath = sourceSets["test"].runtimeClasspath + oldest
        useJUnitPlatform { excludeTags("virtual-threads") }
    }

tasks.named("check") { dependsOn(oldestTest) }

listOf("test", "virtualThreadTest").forEach { tasks.named<Test>(it) { classpath += newest } }

tasks.named<Sync>("bundleJars") { from(gpuJar) }

tasks.register<JavaExec>("benchmark") {
    description = "Measures the module beside a stock session, on the CPU. Its parts go in --args."
    mainClass = "io.ctxpool.onnxruntime.Benchmark"
    classpath = sourceSets["test"].runtimeClasspath + newest
    systemProperties(providers.systemPropertiesPrefixedBy("bench.").get())
}

tasks.named<JavaExec>("example") {
    dependsOn(downloadModels)
    mainClass = "io.ctxpool.onnxruntime.example.Search"
    classpath += newest
    systemProperty("models", models)
}
