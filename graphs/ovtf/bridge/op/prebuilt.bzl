"""A repository for an installed library, whose folder an environment variable names."""

def _prebuilt(context):
    folder = context.os.environ[context.attr.variable]
    library = context.attr.library.split("/")[-1]
    context.symlink(folder + "/include", "include")
    context.symlink(folder + "/" + context.attr.library, library)
    context.file("BUILD", """
cc_library(
    name = "{name}",
    srcs = ["{library}"],
    hdrs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
""".format(name = context.name, library = library))

prebuilt = repository_rule(
    _prebuilt,
    attrs = {"library": attr.string(), "variable": attr.string()},
    environ = ["TENSORFLOW_DIR", "BACKEND_DIR"],
)
