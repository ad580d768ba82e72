// Reads an iterator on another device through functions, as the GeneratorDataset under TensorFlow's
// copy_to_device does. Two further functions save and restore that iterator.

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "data/reader.h"
#include "data/source_dataset.h"
#include "tensorflow/core/data/captured_function.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfwire::data {
namespace {

using tensorflow::data::CapturedFunction;
using tensorflow::data::FunctionMetadata;
using tensorflow::data::IteratorContext;

// init: () -> handle; next: handle -> element; finalize: handle -> anything;
// save: handle -> state; restore: handle, state -> anything.
enum Function { kInit, kNext, kFinalize, kSave, kRestore, kFunctions };

REGISTER_OP("TfwireCopyDataset")
    // What the functions capture, one after the other.
    .Input("captured: Tcaptured")
    .Output("handle: variant")
    .Attr("Tcaptured: list(type) >= 0")
    .Attr("functions: list(func) >= 5")
    .Attr("captured_counts: list(int) >= 5")
    .Attr("output_types: list(type) >= 1")
    .Attr("output_shapes: list(shape) >= 1")
    .SetDoNotOptimize()
    .SetTypeConstructor(tensorflow::full_type::VariadicTensorContainer(tensorflow::TFT_DATASET,
                                                                       "output_types"))
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

class CopyDataset final : public SourceDataset {
 public:
  using Functions = std::array<std::unique_ptr<CapturedFunction>, kFunctions>;

  CopyDataset(tensorflow::OpKernelContext* op, const Outputs& outputs, Functions functions)
      : SourceDataset(op, outputs), functions_(std::move(functions)) {}

 private:
  class Iterator final : public tensorflow::data::DatasetIterator<CopyDataset> {
   public:
    using DatasetIterator::DatasetIterator;

    ~Iterator() override {
      Tensors ignored;
      if (!handle_.empty()) functions_[kFinalize]->RunInstantiated(handle_, &ignored).IgnoreError();
    }

    absl::Status Initialize(IteratorContext* context) override {
      for (int i = 0; i < kFunctions; ++i) {
        TF_RETURN_IF_ERROR(dataset()->functions_[i]->Instantiate(context, &functions_[i]));
      }
      return functions_[kInit]->RunWithBorrowedArgs(context, {}, &handle_);
    }

    absl::Status GetNextInternal(IteratorContext* context, Tensors* out, bool* end) override {
      std::lock_guard lock(mutex_);
      const absl::Status status =
          functions_[kNext]->RunWithBorrowedArgs(context, handle_, out, model_node());
      *end = absl::IsOutOfRange(status);
      return *end ? absl::OkStatus() : status;
    }

    absl::Status SaveInternal(tensorflow::data::SerializationContext*,
                              tensorflow::data::IteratorStateWriter* writer) override {
      std::lock_guard lock(mutex_);
      Tensors state;
      TF_RETURN_IF_ERROR(functions_[kSave]->RunInstantiated(handle_, &state));
      if (state.size() != 1) return absl::InvalidArgumentError("tfwire: a state is one tensor");
      return writer->WriteTensor(prefix(), "source", state[0]);
    }

    absl::Status RestoreInternal(IteratorContext* context,
                                 tensorflow::data::IteratorStateReader* reader) override {
      std::lock_guard lock(mutex_);
      Tensors arguments = handle_, ignored;
      TF_RETURN_IF_ERROR(reader->ReadTensor(prefix(), "source", &arguments.emplace_back()));
      return functions_[kRestore]->RunWithBorrowedArgs(context, arguments, &ignored);
    }

    std::shared_ptr<tensorflow::data::model::Node> CreateNode(
        IteratorContext*, tensorflow::data::model::Node::Args arguments) const override {
      return tensorflow::data::model::MakeSourceNode(std::move(arguments));
    }

   private:
    std::array<std::unique_ptr<tensorflow::data::InstantiatedCapturedFunction>, kFunctions>
        functions_;
    // Of the iterator on the other device.
    Tensors handle_;
    std::mutex mutex_;
  };

  std::unique_ptr<tensorflow::data::IteratorBase> MakeIteratorInternal(
      const std::string& prefix) const override {
    return std::make_unique<Iterator>(Iterator::Params{this, prefix + "::TfwireCopy"});
  }

  // TensorFlow then rewrites the rest of the pipeline around it.
  absl::Status AsGraphDefInternal(tensorflow::data::SerializationContext*, DatasetGraphDefBuilder*,
                                  tensorflow::Node**) const override {
    return absl::UnimplementedError("tfwire: a copy to a device cannot be written as a graph");
  }

  const Functions functions_;
};

class CopyDatasetOp final : public tensorflow::data::DatasetOpKernel {
 public:
  explicit CopyDatasetOp(tensorflow::OpKernelConstruction* op) : DatasetOpKernel(op) {
    std::vector<tensorflow::NameAttrList> functions;
    OP_REQUIRES_OK(op, op->GetAttr("functions", &functions));
    OP_REQUIRES_OK(op, op->GetAttr("captured_counts", &captured_counts_));
    OP_REQUIRES_OK(op, outputs_.Read(op));
    for (int i = 0; i < kFunctions; ++i) {
      OP_REQUIRES_OK(op, FunctionMetadata::Create(op, std::move(functions[i]), {}, &metadata_[i]));
    }
  }

 private:
  void MakeDataset(tensorflow::OpKernelContext* op, tensorflow::data::DatasetBase** out) override {
    CopyDataset::Functions functions;
    for (int i = 0, input = 0; i < kFunctions; ++i) {
      Tensors captured;
      while (int(captured.size()) < captured_counts_[i] && input < op->num_inputs()) {
        captured.push_back(op->input(input++));
      }
      OP_REQUIRES_OK(
          op, CapturedFunction::Create(op, metadata_[i], std::move(captured), &functions[i]));
    }
    *out = new CopyDataset(op, outputs_, std::move(functions));
  }

  Outputs outputs_;
  std::vector<int> captured_counts_;
  std::array<std::shared_ptr<FunctionMetadata>, kFunctions> metadata_;
};

// TensorFlow saves iterators on a CPU alone, so any other device gets its own GeneratorDataset.
REGISTER_KERNEL_BUILDER(Name("TfwireCopyDataset").Device(tensorflow::DEVICE_CPU), CopyDatasetOp);

}  // namespace
}  // namespace tfwire::data
