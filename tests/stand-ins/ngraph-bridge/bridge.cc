#include "abi.h"

extern "C" const char *openvino_flavour();
extern "C" const char *tensorflow_flavour();

extern "C" const char *bridge_flavour() {
  static const std::string flavour = std::string("bridge " FLAVOUR " " TYPE ", openvino ") + openvino_flavour();
  return *tensorflow_flavour() ? flavour.c_str() : nullptr;
}
