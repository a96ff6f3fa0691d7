// Which modules users get, and how: each as io.ctxpool:ctxpool-NAME, with its sources, Javadoc and POM.

val published =
    mapOf(
        "core" to "Pooled CUDA contexts, shared cuBLAS and cuSOLVER handles, and GPU checkpoints",
        "djl" to "ctxpool's buffers and checkpoints for the Deep Java Library",
        "javacpp" to "ctxpool's streams, handles and buffers as JavaCPP's CUDA types",
        "micrometer" to "ctxpool's pool, memory and checkpoint figures for Micrometer",
        "onnxruntime" to "ONNX Runtime's models in ctxpool's scopes and pools",
        "spark" to "ctxpool's runtimes and checkpoints for Apache Spark",
    )

published[name]?.let { summary ->
    apply(plugin = "maven-publish")

    configure<JavaPluginExtension> {
        withSourcesJar()
        withJavadocJar()
    }

    tasks.named<Javadoc>("javadoc") {
        (options as StandardJavadocDocletOptions).apply {
            encoding = "UTF-8"
            noTimestamp(true)
            addBooleanOption("Xdoclint:all,-missing", true)
            jFlags("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
        }
    }

    val hasDescriptor = file("src/main/java/module-info.java").exists()
    tasks.withType<Jar>().configureEach {
        from(rootProject.file("LICENSE")) { into("META-INF") }
        manifest.attributes("Implementation-Title" to "ctxpool-${project.name}", "Implementation-Version" to project.version)
        if (name == "jar" && !hasDescriptor) manifest.attributes("Automatic-Module-Name" to "io.ctxpool.${project.name}")
    }

    the<PublishingExtension>().publications.create<MavenPublication>("maven") {
        from(components["java"])
        artifactId = "ctxpool-${project.name}"
        pom {
            name.set(artifactId)
            description.set(summary)
            licenses {
                license {
                    name.set("Apache-2.0")
                    url.set("https://www.apache.org/licenses/LICENSE-2.0.txt")
                }
            }
        }
    }

    // The POM says all there is to say, and Gradle's own metadata would name core's plain jar.
    tasks.withType<GenerateModuleMetadata>().configureEach { enabled = false }

    tasks.register("writeApiClassPath") {
        description = "Writes the module's jar, then what it compiles against, to build/api-classpath.txt."
        val classPath = files(tasks.named("jar"), configurations["compileClasspath"])
        val file = layout.buildDirectory.file("api-classpath.txt")
        dependsOn(classPath)
        doLast { file.get().asFile.writeText(classPath.asPath) }
    }
}
