const char *protobuf_version();
