// The ops behind tfwire.collectives. Loading this file registers them.

#include <string>
#include <utility>
#include <vector>

#include "collectives/node_call.h"
#include "offload.h"
#include "status.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tfwire {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::shape_inference::InferenceContext;

absl::Status CollectiveShapes(InferenceContext* c) {
  std::string operation;
  TF_RETURN_IF_ERROR(c->GetAttr("operation", &operation));
  const bool changes_rows =
      operation == "allgather" || operation == "alltoall" || operation == "reducescatter";
  for (int i = 0; i + 1 < c->num_outputs(); ++i) {
    auto shape = c->input(i);
    if (changes_rows && c->Rank(shape) > 0) {
      TF_RETURN_IF_ERROR(c->ReplaceDim(shape, 0, c->UnknownDim(), &shape));
    }
    c->set_output(i, shape);
  }
  c->set_output(c->num_outputs() - 1, c->Vector(c->UnknownDim()));
  return absl::OkStatus();
}

// A collective for each tensor, in the subset `ranks` of the job, or in all of it.
REGISTER_OP("TfwireCollective")
    .Input("tensors: T")
    .Input("arguments: int64")
    .Output("results: T")
    .Output("counts: int64")
    .Attr(
        "T: list({bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, half, bfloat16, "
        "float, double, complex64, complex128})")
    // What the ranks' ops are matched by, if not by the node's name.
    .Attr("key: string")
    .Attr("operation: string")
    .Attr("reduction: string = ''")
    .Attr("ranks: list(int) = []")
    .Attr("is_blocking: bool = false")
    // For a key that is unique only in its own function, which may be called from another.
    .Attr("is_keyed_by_depth: bool = false")
    // For TensorFlow 1's loops, whose iterations overlap.
    .Attr("is_keyed_by_iteration: bool = false")
    // What each tensor is matched by, beside the key, if not by its place in the list.
    .Attr("labels: list(string) = []")
    .SetIsStateful()
    .SetIsDistributedCommunication()
    .SetShapeFn(CollectiveShapes);

class CollectiveOp final : public tensorflow::AsyncOpKernel {
 public:
  explicit CollectiveOp(OpKernelConstruction* c) : AsyncOpKernel(c), node_(def()) {}

  void ComputeAsync(OpKernelContext* c, DoneCallback done) override {
    const absl::StatusOr<Group> group = node_.FindGroup();
    OP_REQUIRES_OK_ASYNC(c, group.status(), done);
    absl::InlinedVector<Tensor, 1> tensors;
    for (int i = 0; i + 1 < c->num_inputs(); ++i) tensors.push_back(c->input(i));
    RunOn(*group, node_.ForKernel(c), tensors, c->cancellation_manager(),
          [c, done = std::move(done)](absl::StatusOr<GroupResult> result) {
            OP_REQUIRES_OK_ASYNC(c, result.status(), done);
            int output = 0;
            for (Tensor& tensor : result->tensors) c->set_output(output++, std::move(tensor));
            OP_REQUIRES_OK_ASYNC(c, SetCounts(c, result->counts), done);
            done();
          });
  }

 private:
  const NodeCall node_;
};

REGISTER_KERNEL_BUILDER(Name("TfwireCollective").Device(tensorflow::DEVICE_CPU), CollectiveOp);

// As `tfwire_group_compare`. The other attributes are those of TfwireCollective.
REGISTER_OP("TfwireCompare")
    .Attr("items: string")
    .Attr("aliases: string")
    .Attr("complaint: string")
    .Attr("key: string")
    .Attr("ranks: list(int) = []")
    .Attr("is_keyed_by_depth: bool = false")
    .Attr("is_keyed_by_iteration: bool = false")
    .SetIsStateful()
    .SetIsDistributedCommunication()
    .SetShapeFn([](InferenceContext*) { return absl::OkStatus(); });

class CompareOp final : public tensorflow::AsyncOpKernel {
 public:
  explicit CompareOp(OpKernelConstruction* c) : AsyncOpKernel(c), node_(def()) {}

  void ComputeAsync(OpKernelContext* c, DoneCallback done) override {
    Offload([this, c, done = std::move(done)] {
      OP_REQUIRES_OK_ASYNC(c, node_.Compare(node_.KeyIn(c), c->cancellation_manager()), done);
      done();
    });
  }

 private:
  const NodeCall node_;
};

REGISTER_KERNEL_BUILDER(Name("TfwireCompare").Device(tensorflow::DEVICE_CPU), CompareOp);
REGISTER_KERNEL_BUILDER(Name("TfwireCompare").Device(tensorflow::DEVICE_GPU), CompareOp);

// Joins the job, for programs that do so in a session.
REGISTER_OP("TfwireInit")
    .SetIsStateful()
    .SetIsDistributedCommunication()
    .SetShapeFn([](InferenceContext*) { return absl::OkStatus(); });

class InitOp final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* c) override { OP_REQUIRES_OK(c, CallStatus(tfwire_world_join())); }
};

REGISTER_KERNEL_BUILDER(Name("TfwireInit").Device(tensorflow::DEVICE_CPU), InitOp);

// Where this rank is when the graph runs, which may be in another job than the one that made it.
REGISTER_OP("TfwirePlace")
    .Output("rank: int32")
    .Output("size: int32")
    .Output("local_rank: int32")
    .Output("local_size: int32")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Scalar());
      return absl::OkStatus();
    });

class PlaceOp final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* c) override {
    tfwire_place place;
    OP_REQUIRES_OK(c, CallStatus(tfwire_world_place(&place)));
    int output = 0;
    for (const size_t number : {place.rank, place.size, place.local_rank, place.local_size}) {
      c->set_output(output++, Tensor(static_cast<int32_t>(number)));
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwirePlace").Device(tensorflow::DEVICE_CPU), PlaceOp);
REGISTER_KERNEL_BUILDER(Name("TfwirePlace")
                            .Device(tensorflow::DEVICE_GPU)
                            .HostMemory("rank")
                            .HostMemory("size")
                            .HostMemory("local_rank")
                            .HostMemory("local_size"),
                        PlaceOp);

}  // namespace
}  // namespace tfwire
