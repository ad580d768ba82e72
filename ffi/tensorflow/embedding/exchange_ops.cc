// The ops on tables that all ranks run together.

#include <string>
#include <vector>

#include "embedding/tables.h"
#include "status.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tfwire::embedding {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

tfwire_floats Floats(const Tensor& tensor) {
  return {static_cast<const float*>(tensor.data()), static_cast<size_t>(tensor.NumElements())};
}

// A layout is a ragged tensor's row splits, or a sparse tensor's indices with its dense shape.
// Scalar weights mean none. Python sets the shapes, since it knows the batch.
TFWIRE_TABLES_OP("TfwireLookup")
    .Input("ids: N * int64")
    .Input("layouts: N * int64")
    .Input("dense_shapes: N * int64")
    .Input("weights: N * float")
    .Output("vectors: N * float")
    .Output("trace: uint8")
    .Attr("combiners: list({'sum', 'mean', 'sqrtn'})")
    .TFWIRE_EXCHANGE.SetShapeFn(tensorflow::shape_inference::UnknownShape);

class LookupOp final : public ExchangeOp {
 public:
  explicit LookupOp(OpKernelConstruction* c) : ExchangeOp(c), tables_(c) {
    OP_REQUIRES_OK(c, c->GetAttr("combiners", &combiners_));
    combiners_.resize(tables_.size());
  }

 private:
  tfwire_status Exchange(OpKernelContext* c, const tfwire_exchange& exchange) override {
    const int count = tables_.size();
    std::vector<tfwire_batch> batches(count);
    for (int i = 0; i < count; ++i) {
      const auto ids = c->input(count + i).unaligned_flat<int64_t>();
      const auto layout = c->input(2 * count + i).unaligned_flat<int64_t>();
      const auto dense_shape = c->input(3 * count + i).unaligned_flat<int64_t>();
      const Tensor& weights = c->input(4 * count + i);
      tfwire_batch& batch = batches[i];
      batch.ids = ids.data();
      batch.ids_len = ids.size();
      batch.has_coordinates = dense_shape.size() > 0;
      batch.layout = layout.data();
      batch.layout_len = layout.size();
      batch.samples = batch.has_coordinates ? dense_shape(0) : 0;
      batch.is_weighted = weights.dims() > 0;
      batch.weights = Floats(weights);
      batch.combiner = combiners_[i].c_str();
    }
    const HeldTables held = tables_.Hold(c);
    std::vector<tfwire_memory> found(count + 1);
    const tfwire_status status = tfwire_tables_lookup(&exchange, held.views.data(), batches.data(),
                                                      count, found.data(), &found[count]);
    for (int i = 0; status == TFWIRE_OK && i <= count; ++i) {
      Yield(c, i, found[i], i < count ? held.views[i].dimension : 0);
    }
    return status;
  }

  const Tables tables_;
  std::vector<std::string> combiners_;
};

REGISTER_KERNEL_BUILDER(Name("TfwireLookup").Device(tensorflow::DEVICE_CPU), LookupOp);

// The values come flat.
REGISTER_OP("TfwireLookupGradient")
    .Input("upstream: N * float")
    .Input("trace: uint8")
    .Output("indices: N * int64")
    .Output("values: N * float")
    .Attr("N: int >= 1")
    .SetIsStateful()
    .TFWIRE_EXCHANGE.SetShapeFn(tensorflow::shape_inference::UnknownShape);

class LookupGradientOp final : public ExchangeOp {
 public:
  using ExchangeOp::ExchangeOp;

 private:
  tfwire_status Exchange(OpKernelContext* c, const tfwire_exchange& exchange) override {
    const int count = c->num_inputs() - 1;
    std::vector<tfwire_floats> upstream;
    for (int i = 0; i < count; ++i) upstream.push_back(Floats(c->input(i)));
    std::vector<tfwire_memory> found(2 * count);
    const tfwire_status status =
        tfwire_tables_gradient(&exchange, Lend(c->input(count).tensor_data()), upstream.data(),
                               count, found.data(), &found[count]);
    for (int i = 0; status == TFWIRE_OK && i < 2 * count; ++i) Yield(c, i, found[i]);
    return status;
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireLookupGradient").Device(tensorflow::DEVICE_CPU),
                        LookupGradientOp);

// Dumps, or loads and gives the notes of the dump. The words are those of `tfwire_dump`.
TFWIRE_TABLES_OP("TfwireDump")
    .Input("folder: string")
    .Input("notes: string")
    .Output("loaded_notes: uint8")
    .Attr("slots: list(string)")
    .Attr("is_load: bool")
    .TFWIRE_EXCHANGE.SetShapeFn(tensorflow::shape_inference::UnknownShape);

class DumpOp final : public ExchangeOp {
 public:
  explicit DumpOp(OpKernelConstruction* c) : ExchangeOp(c), tables_(c) {
    OP_REQUIRES_OK(c, c->GetAttr("slots", &slots_));
    OP_REQUIRES_OK(c, c->GetAttr("is_load", &is_load_));
    slots_.resize(tables_.size());
  }

 private:
  tfwire_status Exchange(OpKernelContext* c, const tfwire_exchange& exchange) override {
    const auto text = [&](int input) {
      const auto strings = c->input(tables_.size() + input).unaligned_flat<tensorflow::tstring>();
      return strings.size() == 1 ? std::string(strings(0)) : "";
    };
    std::vector<const char*> slots;
    for (const std::string& slot : slots_) slots.push_back(slot.c_str());
    const HeldTables held = tables_.Hold(c);
    const std::string folder = text(0);
    const tfwire_dump dump{Lend(folder), held.views.data(), slots.data(), slots.size()};
    tfwire_memory notes{};
    const tfwire_status status = is_load_ ? tfwire_tables_load(&exchange, dump, &notes)
                                          : tfwire_tables_dump(&exchange, dump, text(1).c_str());
    if (status == TFWIRE_OK) Yield(c, 0, notes);
    return status;
  }

  const Tables tables_;
  std::vector<std::string> slots_;
  bool is_load_ = false;
};

REGISTER_KERNEL_BUILDER(Name("TfwireDump").Device(tensorflow::DEVICE_CPU), DumpOp);

}  // namespace
}  // namespace tfwire::embedding
