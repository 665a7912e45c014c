int ade() { return 0; }
