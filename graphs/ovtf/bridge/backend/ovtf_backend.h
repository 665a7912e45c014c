// A C interface, since TensorFlow and OpenVINO are built with different C++ ABIs.
#pragma once

#include <stddef.h>

#define OVTF_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// result = max(x * weights, 0), for row-major matrices. Returns null, or what went wrong.
OVTF_API const char *ovtf_dense_relu(const float *x, const float *weights, float *result, size_t rows, size_t inner,
                                     size_t columns);

OVTF_API const char *ovtf_openvino_version(void);

#ifdef __cplusplus
}
#endif
