load("@rules_cc//cc:defs.bzl", "cc_import", "cc_library")

cc_library(
    name = "tensorflow",
    # These must be as TensorFlow was built: they change the layout of its classes.
    defines = [
        "EIGEN_MAX_ALIGN_BYTES=64",
        "NDEBUG",
        "_GLIBCXX_USE_CXX11_ABI=1",
    ],
    includes = [
        "include",
        "include/external/com_github_grpc_grpc/include",  # 2.21
        "include/external/farmhash_archive/src",
        "include/external/grpc/include",  # 2.22
        "include/external/highwayhash",
    ],
    textual_hdrs = glob(["include/**"]),
    visibility = ["//visibility:public"],
    deps = [
        ":cc",
        ":framework",
    ],
)

cc_import(
    name = "cc",
    shared_library = "libtensorflow_cc.so.2",
)

cc_import(
    name = "framework",
    shared_library = "libtensorflow_framework.so.2",
)
