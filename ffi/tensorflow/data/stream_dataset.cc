// The op behind tfwire.data.StreamDataset.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "data/reader.h"
#include "data/source_dataset.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/kernels/ragged_tensor_variant.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire::data {
namespace {

using tensorflow::Tensor;
using tensorflow::data::IteratorContext;

REGISTER_OP("TfwireStreamDataset")
    .Output("handle: variant")
    .Attr("options: string")
    .Attr("signature: string")
    .Attr("timeout: float")
    // Of each output: what it is, and how many of the signature's dense tensors make it.
    .Attr("kinds: list({'dense', 'sparse', 'ragged'})")
    .Attr("widths: list(int)")
    .Attr("output_types: list(type) >= 1")
    .Attr("output_shapes: list(shape) >= 1")
    .SetIsStateful()
    .SetTypeConstructor(tensorflow::full_type::VariadicTensorContainer(tensorflow::TFT_DATASET,
                                                                       "output_types"))
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

// What every dataset of one op has in common.
struct StreamAttributes {
  absl::Status Read(tensorflow::OpKernelConstruction* op) {
    std::string signature_json;
    TF_RETURN_IF_ERROR(op->GetAttr("options", &options));
    TF_RETURN_IF_ERROR(op->GetAttr("signature", &signature_json));
    TF_RETURN_IF_ERROR(op->GetAttr("timeout", &timeout));
    TF_RETURN_IF_ERROR(op->GetAttr("kinds", &kinds));
    TF_RETURN_IF_ERROR(op->GetAttr("widths", &widths));
    TF_ASSIGN_OR_RETURN(signature, NewSignature(signature_json));
    for (const auto& [name, value] : op->def().attr()) {
      if (name[0] != '_' && !absl::StartsWith(name, "output_")) own.emplace_back(name, value);
    }
    return outputs.Read(op);
  }

  std::string options;
  Signature signature;
  float timeout;
  std::vector<std::string> kinds;
  std::vector<int> widths;
  Outputs outputs;
  // Those that TensorFlow does not add by itself when it writes the dataset as a graph.
  std::vector<std::pair<std::string, tensorflow::AttrValue>> own;
};

// Puts sparse and ragged tensors into the variants that tf.data keeps them in.
absl::Status Assemble(const StreamAttributes& attributes, absl::Span<Tensor> parts, Tensors* out) {
  for (size_t i = 0; i < attributes.kinds.size(); ++i) {
    const size_t width = i < attributes.widths.size() ? attributes.widths[i] : 0;
    if (width == 0 || width > parts.size()) {
      return absl::InvalidArgumentError("tfwire: the widths do not match the signature");
    }
    if (attributes.kinds[i] == "sparse") {
      out->emplace_back(tensorflow::DT_VARIANT, tensorflow::TensorShape{int64_t(width)});
      for (size_t part = 0; part < width; ++part) {
        out->back().vec<tensorflow::Variant>()(part) = std::move(parts[part]);
      }
    } else if (attributes.kinds[i] == "ragged") {
      out->emplace_back(tensorflow::DT_VARIANT, tensorflow::TensorShape{});
      out->back().scalar<tensorflow::Variant>()() =
          tensorflow::RaggedTensorVariant(parts[0], {parts.begin() + 1, parts.begin() + width});
    } else {
      out->push_back(std::move(parts[0]));
    }
    parts.remove_prefix(width);
  }
  return {};
}

class StreamDataset final : public SourceDataset {
 public:
  StreamDataset(tensorflow::OpKernelContext* op, std::shared_ptr<const StreamAttributes> attributes,
                Subscriber share)
      : SourceDataset(op, attributes->outputs),
        attributes_(std::move(attributes)),
        share_(std::move(share)) {}

 private:
  class Iterator final : public tensorflow::data::DatasetIterator<StreamDataset> {
   public:
    using DatasetIterator::DatasetIterator;

    absl::Status Initialize(IteratorContext*) override {
      TF_ASSIGN_OR_RETURN(subscriber_, StartSubscriber(dataset()->attributes_->options));
      return {};
    }

    absl::Status GetNextInternal(IteratorContext* context, Tensors* out, bool* end) override {
      const StreamAttributes& attributes = *dataset()->attributes_;
      // Or autotuning would take the wait for work, and answer it with threads.
      RecordStop(context);
      auto parts = Read(subscriber_, attributes.signature, attributes.timeout,
                        context->cancellation_manager());
      RecordStart(context);
      TF_RETURN_IF_ERROR(parts.status());
      *end = !parts->has_value();
      return *end ? absl::OkStatus() : Assemble(attributes, absl::MakeSpan(**parts), out);
    }

    // A stream has no position to keep: an iterator that is restored reads on from the live one.
    bool SymbolicCheckpointCompatible() const override { return true; }
    absl::Status SaveInternal(tensorflow::data::SerializationContext*,
                              tensorflow::data::IteratorStateWriter* writer) override {
      return writer->WriteScalar(prefix(), "is_live", int64_t{1});
    }
    absl::Status RestoreInternal(IteratorContext*,
                                 tensorflow::data::IteratorStateReader*) override {
      return {};
    }

    std::shared_ptr<tensorflow::data::model::Node> CreateNode(
        IteratorContext*, tensorflow::data::model::Node::Args arguments) const override {
      return tensorflow::data::model::MakeSourceNode(std::move(arguments));
    }

   private:
    Subscriber subscriber_;
  };

  std::unique_ptr<tensorflow::data::IteratorBase> MakeIteratorInternal(
      const std::string& prefix) const override {
    return std::make_unique<Iterator>(Iterator::Params{this, prefix + "::TfwireStream"});
  }

  absl::Status AsGraphDefInternal(tensorflow::data::SerializationContext*,
                                  DatasetGraphDefBuilder* builder,
                                  tensorflow::Node** node) const override {
    return builder->AddDataset(this, {}, {attributes_->own.begin(), attributes_->own.end()}, node);
  }

  const std::shared_ptr<const StreamAttributes> attributes_;
  // Keeps the stream open between iterators.
  const Subscriber share_;
};

class StreamDatasetOp final : public tensorflow::data::DatasetOpKernel {
 public:
  explicit StreamDatasetOp(tensorflow::OpKernelConstruction* op) : DatasetOpKernel(op) {
    OP_REQUIRES_OK(op, attributes_->Read(op));
  }

 private:
  void MakeDataset(tensorflow::OpKernelContext* op, tensorflow::data::DatasetBase** out) override {
    OP_REQUIRES_VALUE(Subscriber share, op, NewSubscriber(attributes_->options));
    *out = new StreamDataset(op, attributes_, std::move(share));
  }

  const std::shared_ptr<StreamAttributes> attributes_ = std::make_shared<StreamAttributes>();
};

REGISTER_KERNEL_BUILDER(Name("TfwireStreamDataset").Device(tensorflow::DEVICE_CPU),
                        StreamDatasetOp);

}  // namespace
}  // namespace tfwire::data
