#include "abi.h"

extern "C" const char *ngraph_flavour() { return FLAVOUR " " TYPE; }
