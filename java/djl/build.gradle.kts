plugins { `java-library` }

apply(from = rootProject.file("gradle/java-module.gradle.kts"))

apply(from = rootProject.file("gradle/example.gradle.kts"))

val platform = "linux-" + System.getProperty("os.arch").replace("amd64", "x86_64")

// The engine for the GPU bundle, which has no room for PyTorch.
val mxnet = configurations.create("mxnet") { isTransitive = false }

dependencies {
    api(project(":core"))
    api(libs.djl.api)
    testRuntimeOnly(libs.djl.pytorch.engine)
    testRuntimeOnly(libs.djl.pytorch.jni)
    testRuntimeOnly(variantOf(libs.djl.pytorch.native) { classifier(platform) })
    testRuntimeOnly(libs.slf4j.nop)
    mxnet(libs.djl.mxnet.engine)
    mxnet(variantOf(libs.djl.mxnet.native) { classifier(platform) })
}

tasks.named<Sync>("bundleJars") {
    from(mxnet)
    exclude("pytorch-*")
}

// Offline, DJL downloads no engine and sends no telemetry. It unpacks the engine from the jars above.
val djlEnvironment =
    mapOf(
        "DJL_OFFLINE" to "true",
        "OPT_OUT_TRACKING" to "true",
        "DJL_CACHE_DIR" to layout.buildDirectory.dir("djl-cache").get().asFile.path,
        "OMP_NUM_THREADS" to "1",
    )

tasks.withType<Test>().configureEach {
    environment(djlEnvironment)
    // The engine's own JNI code draws warnings as it loads, and this module has none.
    jvmArgs = jvmArgs - "-Xcheck:jni"
}

tasks.named<JavaExec>("example") {
    mainClass = "io.ctxpool.djl.example.Rings"
    environment(djlEnvironment)
}
