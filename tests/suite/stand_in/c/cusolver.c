// cuSOLVER of CUDA release MAJOR, which only tells its version. It is linked to cuSPARSE with no path to
// that.
int cusolverGetProperty(int property, int* value) {
  *value = property == 0 ? MAJOR - 1 : 1;
  return 0;
}
