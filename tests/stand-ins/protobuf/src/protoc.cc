#include <google/protobuf/version.h>

#include <cstdio>

// Writes code that needs both the installed header and the shared library.
int main() { return std::printf("//%s\n#define EXTRA protobuf_version()\n", protobuf_version()) < 0; }
