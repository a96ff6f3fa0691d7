# Sourced by the DJL bundle's `run`. Sets the tests up as java/djl/build.gradle.kts does.

export DJL_OFFLINE=true OPT_OUT_TRACKING=true DJL_CACHE_DIR=$home/djl-cache OMP_NUM_THREADS=1
check_jni=
