int mkldnn(void);
