// TfwireCollective on a GPU. It needs nothing of CUDA's: the stream is only passed on.

#include <memory>
#include <utility>
#include <vector>

#include "collectives/node_call.h"
#include "collectives/pending.h"
#include "status.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "xla/stream_executor/stream.h"

namespace tfwire {
namespace {

// An output whose shape depends on the other ranks.
struct LateOutput {
  tensorflow::OpKernelContext* context;
  int index;

  static void* Allocate(void* self, const size_t* sizes, size_t rank) {
    const auto [context, index] = *static_cast<const LateOutput*>(self);
    tensorflow::TensorShape shape;
    tensorflow::Tensor* output = nullptr;
    const std::vector<int64_t> dimensions(sizes, sizes + rank);
    const bool is_allocated = tensorflow::TensorShape::BuildTensorShape(dimensions, &shape).ok() &&
                              context->allocate_output(index, shape, &output).ok();
    return is_allocated ? output->data() : nullptr;
  }
};

class GpuCollectiveOp final : public tensorflow::AsyncOpKernel {
 public:
  explicit GpuCollectiveOp(tensorflow::OpKernelConstruction* c) : AsyncOpKernel(c), node_(def()) {}

  void ComputeAsync(tensorflow::OpKernelContext* c, DoneCallback done) override {
    const int count = c->num_inputs() - 1;
    auto late = std::make_shared<std::vector<LateOutput>>(count);
    const absl::StatusOr<GroupRequest> request = Start(c, *late);
    OP_REQUIRES_OK_ASYNC(c, request.status(), done);
    WhenComplete(*request, c->cancellation_manager(),
                 [c, count, late, request = *request, done = std::move(done)] {
                   const absl::StatusOr<std::vector<int64_t>> counts = TakeCounts(request, count);
                   OP_REQUIRES_OK_ASYNC(c, counts.status(), done);
                   OP_REQUIRES_OK_ASYNC(c, SetCounts(c, *counts), done);
                   done();
                 });
  }

 private:
  // The context keeps the inputs and the outputs until the op is done.
  absl::StatusOr<GroupRequest> Start(tensorflow::OpKernelContext* c,
                                     std::vector<LateOutput>& late) const {
    const absl::StatusOr<Group> group = node_.FindGroup();
    TF_RETURN_IF_ERROR(group.status());
    const tensorflow::DeviceContext* device = c->op_device_context();
    if (device == nullptr || device->stream() == nullptr) {
      return absl::InternalError("tfwire: the GPU has no stream");
    }
    const bool keeps_shape = node_.operation == "allreduce" || node_.operation == "broadcast";
    std::vector<Operand> operands;
    std::vector<tfwire_gpu_output> outputs;
    for (size_t i = 0; i < late.size(); ++i) {
      const int index = i;
      const tensorflow::Tensor& input = c->input(index);
      const auto sizes = input.shape().dim_sizes();
      operands.push_back(
          {input.dtype(), {sizes.begin(), sizes.end()}, Lend(input.tensor_data()), nullptr});
      if (keeps_shape) {
        tensorflow::Tensor* output = nullptr;
        TF_RETURN_IF_ERROR(
            c->forward_input_or_allocate_output({index}, index, input.shape(), &output));
        outputs.push_back({output->data(), output->TotalBytes(), nullptr, nullptr});
      } else {
        late[i] = {c, index};
        outputs.push_back({nullptr, 0, LateOutput::Allocate, &late[i]});
      }
    }
    return SubmitOnGpu(*group, node_.ForKernel(c), operands, outputs.data(),
                       device->stream()->platform_specific_handle().stream);
  }

  const NodeCall node_;
};

REGISTER_KERNEL_BUILDER(Name("TfwireCollective")
                            .Device(tensorflow::DEVICE_GPU)
                            .HostMemory("arguments")
                            .HostMemory("counts"),
                        GpuCollectiveOp);

}  // namespace
}  // namespace tfwire
