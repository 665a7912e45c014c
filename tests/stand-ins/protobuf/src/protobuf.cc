const char *protobuf_version() { return " protobuf 3.9.2"; }
