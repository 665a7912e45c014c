#include "tensorflow/framework.h"

#include "abi.h"
#include "tensorflow/generated.h"

#if !defined(NO_AWS) || !defined(NO_HDFS) || !defined(NO_NCCL) || !defined(API_V2)
#error "a --config is missing"
#endif

const char *tensorflow_flavour() {
  static const std::string flavour = std::string(FLAVOUR) + EXTRA;
  return flavour.c_str();
}
