# deps = protodeps + well_known_proto_libs(),
