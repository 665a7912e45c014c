package(default_visibility = ["//visibility:public"])

[config_setting(name = name, define_values = {name: "1"}) for name in ["mkl", "system_protobuf"]]

genrule(
    name = "generate",
    srcs = select({":mkl": ["@mkl_linux//:libraries"], "//conditions:default": []}),
    outs = ["generated.h"],
    cmd = select({
        ":mkl": "echo '#define EXTRA \" mkl\"' > $@",
        ":system_protobuf": "protoc | cat $(PROTOBUF_INCLUDE_PATH)/google/protobuf/version.h - > $@",
        "//conditions:default": "echo '#define EXTRA \"\"' > $@",
    }),
)

[cc_binary(
    name = "libtensorflow_%s.so.2" % name,
    srcs = ["framework.cc", "framework.h", "generated.h", "//:abi.h"],
    linkopts = ["-Wl,-soname,libtensorflow_%s.so.2" % name] + select({":system_protobuf": ["-lprotobuf"], "//conditions:default": []}),
    linkshared = True,
) for name in ["framework", "cc"]]
