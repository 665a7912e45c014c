LINKS = {
    "//third_party/systemlibs:protobuf.bzl": "protobuf.bzl",
}
