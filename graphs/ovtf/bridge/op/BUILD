cc_binary(
    name = "_ovtf_op.so",
    srcs = ["dense_relu.cc"],
    copts = [
        "-std=c++17",
        "-DEIGEN_MAX_ALIGN_BYTES=64",
    ],
    linkshared = True,
    deps = [
        "@backend",
        "@tensorflow",
    ],
)
