// A module's example, in src/example/java. It is compiled with the tests, which run it, and is not published.

val tests = the<SourceSetContainer>()["test"]

tests.java.srcDir("src/example/java")

tasks.register<JavaExec>("example") {
    description = "Runs the module's example. Arguments go in --args."
    classpath = tests.runtimeClasspath
    workingDir = rootDir
}
