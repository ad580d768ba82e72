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

// Says which of `values` belong to which sample. The layout is a ragged tensor's row splits, a
// sparse tensor's indices with its dense shape, or a scalar if `values` has a row for each sample.
// Then its splits are made in `splits`.
void SetLayout(const Tensor& values, const Tensor& layout, const Tensor& dense_shape,
               std::vector<int64_t>& splits, tfwire_batch& batch) {
  batch.has_coordinates = dense_shape.NumElements() > 0;
  batch.samples = batch.has_coordinates ? dense_shape.unaligned_flat<int64_t>()(0) : 0;
  batch.layout = layout.unaligned_flat<int64_t>().data();
  batch.layout_len = layout.NumElements();
  if (layout.dims() > 0) return;
  const int64_t width = values.dims() > 1 ? values.dim_size(1) : 1;
  splits.resize(values.dims() > 0 ? values.dim_size(0) + 1 : 0);
  for (size_t i = 0; i < splits.size(); ++i) splits[i] = i * width;
  batch.layout = splits.data();
  batch.layout_len = splits.size();
}

// Scalar weights mean none, and a plain vector of them has the layout of the ids. The attributes
// are those of `tfwire_lookup_options`. Python sets the shapes, since it knows the batch.
TFWIRE_TABLES_OP("TfwireLookup")
    .Input("ids: N * int64")
    .Input("layouts: N * int64")
    .Input("dense_shapes: N * int64")
    .Input("weights: N * float")
    .Input("weight_layouts: N * int64")
    .Input("weight_dense_shapes: N * int64")
    .Output("vectors: N * float")
    .Output("trace: uint8")
    .Attr("combiners: list({'sum', 'mean', 'sqrtn'})")
    .Attr("unknown_keys: list({'insert', 'filter', 'zeros'})")
    .Attr("have_padding: list(bool)")
    .Attr("paddings: list(int)")
    .Attr("float_limits: list(int)")
    .TFWIRE_EXCHANGE.SetShapeFn(tensorflow::shape_inference::UnknownShape);

class LookupOp final : public ExchangeOp {
 public:
  explicit LookupOp(OpKernelConstruction* c) : ExchangeOp(c), tables_(c) {
    const auto read = [&](const char* name, auto& list) {
      OP_REQUIRES_OK(c, c->GetAttr(name, &list));
      list.resize(tables_.size());
    };
    read("combiners", combiners_);
    read("unknown_keys", unknown_keys_);
    read("have_padding", have_padding_);
    read("paddings", paddings_);
    read("float_limits", float_limits_);
  }

 private:
  absl::Status CheckLayout() const override { return tables_.CheckLayout(); }

  tfwire_status Exchange(OpKernelContext* c, const tfwire_exchange& exchange) override {
    const int count = tables_.size();
    // The second halves are for the weights' layouts.
    std::vector<tfwire_batch> batches(2 * count);
    std::vector<std::vector<int64_t>> splits(2 * count);
    std::vector<tfwire_lookup_options> options(count);
    for (int i = 0; i < count; ++i) {
      const auto input = [&](int list) -> const Tensor& { return c->input(list * count + i); };
      const Tensor &ids = input(1), &weights = input(4);
      tfwire_batch& batch = batches[i];
      batch.ids = ids.unaligned_flat<int64_t>().data();
      batch.ids_len = ids.NumElements();
      SetLayout(ids, input(2), input(3), splits[i], batch);
      batch.is_weighted = weights.dims() > 0;
      batch.weights = Floats(weights);
      batch.combiner = combiners_[i].c_str();
      options[i] = {unknown_keys_[i].c_str(), have_padding_[i], paddings_[i],
                    static_cast<uint64_t>(float_limits_[i]), nullptr};
      if (weights.dims() > 1 || input(5).dims() > 0) {
        SetLayout(weights, input(5), input(6), splits[count + i], batches[count + i]);
        options[i].weights_layout = &batches[count + i];
      }
    }
    const HeldTables held = tables_.Hold(c);
    std::vector<tfwire_memory> found(count + 1);
    const tfwire_status status =
        tfwire_tables_lookup_with(&exchange, held.views.data(), batches.data(), options.data(),
                                  count, found.data(), &found[count]);
    for (int i = 0; status == TFWIRE_OK && i <= count; ++i) {
      Yield(c, i, found[i], i < count ? held.views[i].dimension : 0);
    }
    return status;
  }

  const Tables tables_;
  std::vector<std::string> combiners_, unknown_keys_;
  std::vector<bool> have_padding_;
  std::vector<int64_t> paddings_, float_limits_;
};

REGISTER_KERNEL_BUILDER(Name("TfwireLookup").Device(tensorflow::DEVICE_CPU), LookupOp);

// Each table's gradient is as `tfwire_tables_send_gradient` gives it.
REGISTER_OP("TfwireLookupGradient")
    .Input("upstream: N * float")
    .Input("trace: uint8")
    .Output("gradients: N * uint8")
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
    std::vector<tfwire_memory> found(count);
    const tfwire_status status = tfwire_tables_send_gradient(
        &exchange, Lend(c->input(count).tensor_data()), upstream.data(), count, found.data());
    for (int i = 0; status == TFWIRE_OK && i < count; ++i) Yield(c, i, found[i]);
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
  absl::Status CheckLayout() const override { return tables_.CheckLayout(); }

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
