plugins { java }

repositories {
    mavenLocal { content { includeGroup("io.ctxpool") } }
    mavenCentral()
}

val ctxpoolVersion = providers.systemProperty("ctxpool.version").get()
val platform = providers.systemProperty("platform").get()

// What the manual tells a user to add beside each module.
val others =
    mapOf(
        "djl" to
            listOf(
                "ai.djl.pytorch:pytorch-engine:0.36.0",
                "ai.djl.pytorch:pytorch-jni:2.7.1-0.36.0",
                "ai.djl.pytorch:pytorch-native-cpu:2.7.1:$platform",
            ),
        "javacpp" to listOf("org.bytedeco:cuda:13.1-9.19-1.5.13:$platform", "org.bytedeco:javacpp:1.5.13:$platform"),
        "onnxruntime" to listOf("com.microsoft.onnxruntime:onnxruntime:1.29.0"),
        "spark" to listOf("org.apache.spark:spark-core_2.13:4.3.0"),
    )

// Each program has a class path of its own, so that no module's POM can make up for another's.
val programs =
    file("../programs").list()!!.map { module ->
        sourceSets.create(module) {
            java.setSrcDirs(listOf("../programs/$module"))
            for (artifact in others[module].orEmpty() + "io.ctxpool:ctxpool-$module:$ctxpoolVersion") {
                dependencies.add(implementationConfigurationName, artifact)
            }
        }
    }

// For an earlier release's examples, which also use JSpecify's annotations.
val all = configurations.runtimeClasspath.get()

programs.forEach { all.extendsFrom(configurations[it.implementationConfigurationName]) }

dependencies { implementation("org.jspecify:jspecify:1.0.1") }

tasks.withType<JavaCompile>().configureEach {
    options.release = 17
    options.compilerArgs.addAll(listOf("-Xlint:all,-path", "-Werror"))
}

tasks.register("writePaths") {
    val paths = programs.associate { file("${it.name}.path") to it.runtimeClasspath } + (file("all.path") to files(all))
    dependsOn(paths.values)
    doLast { paths.forEach { (file, path) -> file.writeText(path.asPath) } }
}
