#include <mkl_cblas.h>

int mkldnn(void) { return mklml_intel(); }
