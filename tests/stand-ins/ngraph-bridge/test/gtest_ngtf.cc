#include <cstdlib>
#include <fstream>

#include "tensorflow/framework.h"
#include "tensorflow/generated.h"

extern "C" const char *bridge_flavour();

int main() { return !(std::ofstream(std::getenv("GTEST_OUTPUT") + 4) << tensorflow_flavour() << bridge_flavour()); }
