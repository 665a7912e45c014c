// What a library was compiled with, as text that the tests read back through the wheel.
#include <string>
#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#ifdef __AVX2__
#define ARCH "avx2"
#else
#define ARCH "plain"
#endif
#define FLAVOUR "abi" TEXT(_GLIBCXX_USE_CXX11_ABI) " " ARCH
