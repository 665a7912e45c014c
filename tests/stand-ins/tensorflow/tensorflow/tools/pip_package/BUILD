sh_binary(
    name = "build_pip_package",
    srcs = ["build_pip_package.sh"],
    data = ["//tensorflow:libtensorflow_framework.so.2"],
)
