plugins { `java-library` }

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

// Nothing is downloaded or reported while the tests run.
val offline =
    mapOf(
        "ORT_DISABLE_TELEMETRY" to "1",
        "DJL_OFFLINE" to "true",
        "OPT_OUT_TRACKING" to "true",
        "DJL_CACHE_DIR" to layout.buildDirectory.dir("djl-cache").get().asFile.path,
        "RUST_FLAVOR" to "cpu",
    )

tasks.withType<Test>().configureEach {
    dependsOn(downloadModels)
    environment(offline)
    systemProperty("models", models)
    // The libraries' own JNI code draws warnings.
    jvmArgs = jvmArgs - "-Xcheck:jni"
}

val oldestTest =
    tasks.register<Test>("oldestTest") {
        group = "verification"
        description = "Runs the tests on the oldest ONNX Runtime that the module claims."
        testClassesDirs = sourceSets["test"].output.classesDirs
        classpath = sourceSets["test"].runtimeClasspath + oldest
        useJUnitPlatform { excludeTags("virtual-threads") }
    }

tasks.named("check") { dependsOn(oldestTest) }

listOf("test", "virtualThreadTest").forEach { tasks.named<Test>(it) { classpath += newest } }

tasks.named<Sync>("bundleJars") { from(gpuJar) }

tasks.register<JavaExec>("benchmark") {
    group = "application"
    description = "Measures the module beside a stock session, on the CPU. Its parts go in --args."
    dependsOn(":cargoBuild")
    mainClass = "io.ctxpool.onnxruntime.Benchmark"
    classpath = sourceSets["test"].runtimeClasspath + newest
    environment(offline)
    systemProperty("java.library.path", rootDir.resolve("build/native/development"))
    systemProperties(providers.systemPropertiesPrefixedBy("bench.").get())
}

tasks.named<JavaExec>("example") {
    dependsOn(downloadModels)
    mainClass = "io.ctxpool.onnxruntime.example.Search"
    classpath += newest
    environment(offline)
    systemProperty("models", models)
}
