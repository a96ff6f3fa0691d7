plugins { java }

apply(from = rootProject.file("gradle/java-module.gradle.kts"))

dependencies {
    implementation(project(":core"))
    implementation(libs.jmh.core)
    implementation(libs.commons.dbcp2) { isTransitive = false }
    implementation(libs.commons.pool2)
    implementation(libs.hdrhistogram)
    implementation(libs.hikaricp)
    runtimeOnly(libs.slf4j.nop)
    annotationProcessor(libs.jmh.generator)
}
