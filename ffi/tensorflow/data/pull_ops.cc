// A stream as a resource, and an op that takes one element from it: what tfwire.compat needs.

#include <mutex>
#include <string>
#include <utility>

#include "data/reader.h"
#include "offload.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"

namespace tfwire::data {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;

REGISTER_OP("TfwireStreamHandle")
    .Output("handle: resource")
    .Attr("options: string")
    // Whether the kernel keeps the stream open. In a graph nothing else lasts from step to step.
    .Attr("is_kept: bool")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

REGISTER_OP("TfwireStreamPull")
    .Input("handle: resource")
    .Output("components: types")
    .Attr("signature: string")
    .Attr("types: list(type) >= 1")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::UnknownShape);

struct StreamResource final : tensorflow::ResourceBase {
  explicit StreamResource(Subscriber subscriber) : subscriber(std::move(subscriber)) {}
  std::string DebugString() const override { return "a stream of tfwire"; }

  const Subscriber subscriber;
};

class StreamHandleOp final : public tensorflow::OpKernel {
 public:
  explicit StreamHandleOp(OpKernelConstruction* op) : OpKernel(op) {
    OP_REQUIRES_OK(op, op->GetAttr("options", &options_));
    OP_REQUIRES_OK(op, op->GetAttr("is_kept", &is_kept_));
  }

  void Compute(OpKernelContext* op) override {
    std::lock_guard lock(mutex_);
    tensorflow::Tensor handle = kept_;
    if (handle.NumElements() == 0) {
      OP_REQUIRES_VALUE(Subscriber subscriber, op, StartSubscriber(options_));
      handle = tensorflow::Tensor(tensorflow::DT_RESOURCE, {});
      handle.scalar<tensorflow::ResourceHandle>()() =
          tensorflow::ResourceHandle::MakeRefCountingHandle(
              new StreamResource(std::move(subscriber)), op->device()->name());
    }
    if (is_kept_) kept_ = handle;
    op->set_output(0, handle);
  }

 private:
  std::string options_;
  bool is_kept_;
  std::mutex mutex_;
  tensorflow::Tensor kept_;
};

class StreamPullOp final : public tensorflow::AsyncOpKernel {
 public:
  explicit StreamPullOp(OpKernelConstruction* op) : AsyncOpKernel(op) {
    std::string json;
    OP_REQUIRES_OK(op, op->GetAttr("signature", &json));
    OP_REQUIRES_VALUE(signature_, op, NewSignature(json));
  }

  void ComputeAsync(OpKernelContext* op, DoneCallback done) override {
    Offload([this, op, done = std::move(done)] {
      OP_REQUIRES_OK_ASYNC(op, Pull(op), done);
      done();
    });
  }

 private:
  absl::Status Pull(OpKernelContext* op) const {
    tensorflow::core::RefCountPtr<StreamResource> stream;
    TF_RETURN_IF_ERROR(LookupResource(op, tensorflow::HandleFromInput(op, 0), &stream));
    TF_ASSIGN_OR_RETURN(auto tensors,
                        Read(stream->subscriber, signature_, -1, op->cancellation_manager()));
    if (!tensors.has_value()) return absl::OutOfRangeError("tfwire: the stream has ended");
    if (tensors->size() != size_t(op->num_outputs())) {
      return absl::InvalidArgumentError("tfwire: the types do not match the signature");
    }
    for (int i = 0; i < op->num_outputs(); ++i) op->set_output(i, std::move((*tensors)[i]));
    return {};
  }

  Signature signature_;
};

REGISTER_KERNEL_BUILDER(Name("TfwireStreamHandle").Device(tensorflow::DEVICE_CPU), StreamHandleOp);
REGISTER_KERNEL_BUILDER(Name("TfwireStreamPull").Device(tensorflow::DEVICE_CPU), StreamPullOp);

}  // namespace
}  // namespace tfwire::data
