load("@rules_cc//cc:defs.bzl", "cc_library")

# Not grpc_runtime, which a custom build makes depend on the shim.
cc_library(
    name = "tensorflow",
    visibility = ["//visibility:public"],
    deps = [
        "@org_tensorflow//tensorflow/c:c_api_no_xla",
        "@org_tensorflow//tensorflow/compiler/tf2xla:xla_compiler",
        "@org_tensorflow//tensorflow/core:core_cpu_internal",
        "@org_tensorflow//tensorflow/core:framework",
        "@org_tensorflow//tensorflow/core:lib_internal",
        "@org_tensorflow//tensorflow/core/data:captured_function",
        "@org_tensorflow//tensorflow/core/distributed_runtime:base_rendezvous_mgr",
        "@org_tensorflow//tensorflow/core/distributed_runtime:collective_rma_distributed",
        "@org_tensorflow//tensorflow/core/distributed_runtime:request_id",
        "@org_tensorflow//tensorflow/core/distributed_runtime/eager:eager_client",
        "@org_tensorflow//tensorflow/core/distributed_runtime/rpc:grpc_server_lib",
        "@org_tensorflow//tensorflow/core/distributed_runtime/rpc:grpc_session",
        "@org_tensorflow//tensorflow/core/kernels:ragged_tensor_variant",
        "@org_tensorflow//tensorflow/core/nccl:collective_communicator",
    ],
)
