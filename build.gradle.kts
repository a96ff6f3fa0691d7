plugins { base }

apply(from = "gradle/cargo.gradle.kts")

val formatter = configurations.create("formatter") { isTransitive = false }

dependencies { formatter(variantOf(libs.google.java.format) { classifier("all-deps") }) }

fun registerFormatter(name: String, purpose: String, vararg flags: String) =
    tasks.register<JavaExec>(name) {
        group = "formatting"
        description = purpose
        classpath = formatter // The jar's manifest opens the compiler's packages to it.
        jvmArgs("-XX:TieredStopAtLevel=1")
        args(*flags)
        val sources = fileTree("java") { include("*/src/**/*.java") } + fileTree("tests/consumers/programs")
        argumentProviders.add(CommandLineArgumentProvider { sources.map { it.path } })
    }

registerFormatter("formatJava", "Rewrites Java sources with google-java-format.", "--replace")

val checkJavaFormat =
    registerFormatter(
        "checkJavaFormat",
        "Lists Java sources that formatJava would change, and fails if there are any.",
        "--dry-run",
        "--set-exit-if-changed",
    )

tasks.check { dependsOn(checkJavaFormat) }

tasks.register<Sync>("dist") {
    group = "distribution"
    description = "Writes what users install to build/dist."
    dependsOn(":core:distJar")
    from("java/core/build/libs/ctxpool.jar")
    from(tasks.named("cargoBuildShipped")) { exclude("*.so") }
    into(layout.buildDirectory.dir("dist"))
}
