extern "C" const char *tensorflow_flavour();
