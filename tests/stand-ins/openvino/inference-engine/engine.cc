extern "C" const char *ngraph_flavour();
int ade();

extern "C" const char *openvino_flavour() { return ngraph_flavour() + ade(); }
