// What every Java module shares: the compiler and its checks, the test tasks, and the ways to run it outside Gradle.
//
// Before it applies this, a module may say what its framework needs, in tests, examples and bundles alike:
//
//   extra["runEnvironment"]  a map of environment variables
//   extra["runFlags"]        a list of JVM flags
//   extra["testFlags"]       more of them, for its tests alone
//   extra["checkJni"]        false, to test without -Xcheck:jni

val libs = the<VersionCatalogsExtension>().named("libs")
val toolchains = the<JavaToolchainService>()
val sourceSets = the<SourceSetContainer>()

fun library(alias: String) = libs.findLibrary(alias).get()

fun launcher(version: Int) = toolchains.launcherFor { languageVersion.set(JavaLanguageVersion.of(version)) }

val oldestJdk = 17
val newestJdk = 25

// A machine without the oldest supported JDK builds with the one that runs Gradle.
val hasOldestJdk = runCatching { launcher(oldestJdk).get() }.isSuccess
if (hasOldestJdk) the<JavaPluginExtension>().toolchain.languageVersion.set(JavaLanguageVersion.of(oldestJdk))

the<BasePluginExtension>().archivesName.set("ctxpool-$name")

apply(from = rootProject.file("gradle/publishing.gradle.kts"))

val junitConsole = configurations.create("junitConsole")

dependencies {
    "compileOnly"(library("jspecify"))
    "annotationProcessor"(library("errorprone"))
    "annotationProcessor"(library("nullaway"))

    "testCompileOnly"(library("jspecify"))
    "testAnnotationProcessor"(library("errorprone"))
    "testImplementation"(library("junit-jupiter"))
    "testRuntimeOnly"(library("junit-launcher"))
    if (project.name != "core") "testImplementation"(project(":core", "testSupport"))

    junitConsole(library("junit-console"))
}

tasks.withType<JavaCompile>().configureEach {
    val nullAway =
        listOf(
            "-Xep:NullAway:ERROR",
            "-XepOpt:NullAway:AnnotatedPackages=io.ctxpool",
            "-XepOpt:NullAway:CustomInitializerAnnotations=org.openjdk.jmh.annotations.Setup",
            "-XepOpt:NullAway:ExcludedFieldAnnotations=org.openjdk.jmh.annotations.Param",
        )
    val errorProne =
        listOf("-Xplugin:ErrorProne", "-XepExcludedPaths:.*/build/generated/.*") +
            if (name == "compileJava") nullAway else emptyList()

    options.release.set(oldestJdk)
    options.encoding = "UTF-8"
    options.compilerArgs.addAll(
        listOf(
            // exports: JSpecify is deliberately not passed on to users.
            // try: holding a lease is often the whole point of a try block.
            "-Xlint:all,-exports,-processing,-try",
            "-XDcompilePolicy=simple",
            "--should-stop=ifError=FLOW",
            errorProne.joinToString(" "),
        )
    )
    // Each JDK adds warnings of its own, and those must not stop a user's build.
    if (hasOldestJdk) options.compilerArgs.add("-Werror")

    // Error Prone works on the compiler's internals.
    options.isFork = true
    options.forkOptions.jvmArgs =
        listOf("api", "code", "comp", "file", "main", "model", "parser", "processing", "tree", "util").map {
            "--add-opens=jdk.compiler/com.sun.tools.javac.$it=ALL-UNNAMED"
        } + listOf("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
}

val runEnvironment = (findProperty("runEnvironment") as Map<*, *>?).orEmpty().entries.associate { "${it.key}" to "${it.value}" }
fun flags(name: String) = (findProperty(name) as List<*>?).orEmpty().map { "$it" }

val runFlags = listOf("--enable-native-access=ALL-UNNAMED") + flags("runFlags")

// Without keys and an endpoint, a URL would send a test to a cloud's metadata service.
val testEnvironment =
    mapOf("AWS_ENDPOINT_URL" to "http://127.0.0.1:1", "AWS_ACCESS_KEY_ID" to "none", "AWS_SECRET_ACCESS_KEY" to "none")
val testFlags = listOfNotNull("-Xmx3g", "-Xcheck:jni".takeIf { findProperty("checkJni") != false }) + flags("testFlags")

fun <T> T.useRunSettings() where T : Task, T : JavaForkOptions {
    dependsOn(":cargoBuild")
    systemProperty("java.library.path", rootDir.resolve("build/native/development"))
    environment(runEnvironment)
    jvmArgs(runFlags)
}

tasks.withType<JavaExec>().configureEach {
    group = "application"
    useRunSettings()
}

tasks.withType<Test>().configureEach {
    group = "verification"
    useRunSettings()
    doNotTrackState("The outcome depends on the device and on the scheduling of threads")

    testClassesDirs = sourceSets["test"].output.classesDirs
    environment("CTXPOOL_BACKEND", providers.environmentVariable("CTXPOOL_BACKEND").getOrElse("host"))
    environment(testEnvironment)
    jvmArgs(testFlags)

    testLogging {
        events("failed", "skipped")
        exceptionFormat = org.gradle.api.tasks.testing.logging.TestExceptionFormat.FULL
    }

    // The JVM writes JNI warnings past System.out, where Gradle does not see them. So every JVM, a
    // test's children included, copies what it writes to a file of its own.
    val vmLogs = layout.buildDirectory.dir("vm-logs/$name").get().asFile
    val patterns = rootDir.resolve("scripts/jni-warnings.txt")
    jvmArgs("-XX:+UnlockDiagnosticVMOptions", "-XX:+LogVMOutput", "-XX:LogFile=$vmLogs/%p.log")
    doFirst {
        vmLogs.deleteRecursively()
        vmLogs.mkdirs()
    }
    doLast {
        val markers = patterns.readLines()
        val warnings =
            vmLogs.listFiles().orEmpty().flatMap { log ->
                log.readLines().filter { line -> markers.any { it in line } }.distinct().map { "$log: $it" }
            }
        if (warnings.isNotEmpty()) throw GradleException("-Xcheck:jni warned:\n" + warnings.joinToString("\n"))
    }
}

tasks.named<Test>("test") { useJUnitPlatform { excludeTags("soak", "virtual-threads") } }

fun registerTaggedTest(name: String, tags: String) =
    tasks.register<Test>(name) {
        description = "Runs the tests tagged '$tags' on JDK $newestJdk."
        classpath = sourceSets["test"].runtimeClasspath
        javaLauncher.set(launcher(newestJdk))
        useJUnitPlatform { includeTags(tags) }
        mustRunAfter("test")
    }

// Only these have such tests.
if (name == "core" || name == "onnxruntime") {
    val virtualThreadTest = registerTaggedTest("virtualThreadTest", "virtual-threads & !soak")
    tasks.named("check") { dependsOn(virtualThreadTest) }
}
if (name == "core") {
    registerTaggedTest("soakTest", "soak").configure { systemProperties(providers.systemPropertiesPrefixedBy("soak.").get()) }
}

val testJar =
    tasks.register<Jar>("testJar") {
        description = "Packs the tests and their support classes."
        archiveClassifier.set("tests")
        from(sourceSets["test"].output)
    }

val writeSettings =
    tasks.register("writeSettings") {
        description = "Writes the settings above to build/settings.sh, for scripts. The build folder becomes their \$home."
        val folder = layout.buildDirectory.get().asFile
        fun quote(word: Any) = "'$word'".replace("$folder/", "'\"\$home\"'/")
        val lines =
            runEnvironment.entries.map { "export ${quote(it)}\n" } +
                mapOf("run_flags" to runFlags, "test_flags" to testFlags, "test_environment" to testEnvironment.entries)
                    .map { (name, words) -> words.joinToString(" ", "$name=(", ")\n", transform = ::quote) }
        doLast { folder.apply { mkdirs() }.resolve("settings.sh").writeText(lines.joinToString("")) }
    }

tasks.register<Sync>("bundleJars") {
    description = "Gathers every jar that the module and its tests need on a host without Gradle."
    dependsOn(writeSettings)
    from(tasks.named("jar"), testJar, configurations["testRuntimeClasspath"], junitConsole)
    into(layout.buildDirectory.dir("bundle"))
    duplicatesStrategy = DuplicatesStrategy.EXCLUDE
}

tasks.register("writeClassPath") {
    description = "Builds the module and writes its class path to build/classpath.txt."
    val classPath = sourceSets["main"].runtimeClasspath
    val file = layout.buildDirectory.file("classpath.txt")
    dependsOn(classPath, ":cargoBuild")
    doLast { file.get().asFile.apply { parentFile.mkdirs() }.writeText(classPath.asPath) }
}
