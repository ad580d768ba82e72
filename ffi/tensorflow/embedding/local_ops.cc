// The ops on one rank's own shard of a table. Python sets their shapes.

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
using tensorflow::shape_inference::UnknownShape;

// Stateful, so that no graph keeps the shard as a constant.
REGISTER_OP("TfwireMakeShard")
    .Output("shard: dtype")
    .Attr("dtype: {float, half}")
    .Attr("rows: int >= 0")
    .Attr("dimension: int >= 1")
    .Attr("owner: int")
    .Attr("rank: int")
    .Attr("size: int")
    .Attr("distribution: string")
    .Attr("random_seed: int")
    .SetIsStateful()
    .SetShapeFn(UnknownShape);

class MakeShardOp final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* c) override {
    const auto number = [&](const char* name) { return def().attr().at(name).i(); };
    const tfwire_initializer initializer{def().attr().at("distribution").s().c_str(),
                                         static_cast<uint64_t>(number("random_seed"))};
    const bool is_half = output_type(0) == tensorflow::DT_HALF;
    const auto make = is_half ? tfwire_table_make_float16_shard : tfwire_table_make_shard;
    tfwire_memory shard;
    OP_REQUIRES_OK(c, CallStatus(make(number("rows"), number("dimension"), number("owner"),
                                      number("rank"), number("size"), initializer, &shard)));
    Yield(c, 0, shard, number("dimension"));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireMakeShard").Device(tensorflow::DEVICE_CPU), MakeShardOp);

// It has no state, so a graph in which TfwireAddGradient takes the same input drops it.
REGISTER_OP("TfwireMergeGradient")
    .Input("gradient: uint8")
    .Output("indices: int64")
    .Output("values: float")
    .Attr("dimension: int >= 1")
    .SetShapeFn(UnknownShape);

class MergeGradientOp final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* c) override {
    tfwire_memory indices, values;
    OP_REQUIRES_OK(
        c, CallStatus(tfwire_gradient_merge(Lend(c->input(0).tensor_data()), &indices, &values)));
    Yield(c, 0, indices);
    Yield(c, 1, values, def().attr().at("dimension").i());
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireMergeGradient").Device(tensorflow::DEVICE_CPU),
                        MergeGradientOp);

using Views = absl::Span<const tfwire_table>;

// An op on the first of its tables. Any others are an optimizer's slots for that.
class TableOp : public tensorflow::OpKernel {
 public:
  explicit TableOp(OpKernelConstruction* c) : OpKernel(c), tables_(c) {}
  void Compute(OpKernelContext* c) final {
    OP_REQUIRES_OK(c, tables_.Use(c, [&](Views tables) { return Use(c, tables); }));
  }

 protected:
  const Tensor& Argument(OpKernelContext* c, int index) const {
    return c->input(tables_.size() + index);
  }

  absl::StatusOr<float> Scale(OpKernelContext* c, int index) const {
    const tfwire_floats scale = Floats(Argument(c, index));
    if (scale.len != 1) return absl::InvalidArgumentError("tfwire: the rate must be one number");
    return *scale.data;
  }

  const char* Text(const char* attribute) const { return def().attr().at(attribute).s().c_str(); }

 private:
  virtual absl::Status Use(OpKernelContext* c, Views tables) = 0;

  const Tables tables_;
};

TFWIRE_TABLES_OP("TfwireTableUpdate")
    .Input("indices: int64")
    .Input("values: float")
    .Input("scale: float")
    .Attr("how: string")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

class TableUpdateOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    const auto indices = Argument(c, 0).unaligned_flat<int64_t>();
    const tfwire_floats values = Floats(Argument(c, 1));
    const absl::StatusOr<float> scale = Scale(c, 2);
    if (!scale.ok()) return scale.status();
    return CallStatus(tfwire_table_update(&tables[0], Text("how"), *scale, indices.data(),
                                          indices.size(), values.data, values.len));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireTableUpdate").Device(tensorflow::DEVICE_CPU), TableUpdateOp);

TFWIRE_TABLES_OP("TfwireAddGradient")
    .Input("gradient: uint8")
    .Input("scale: float")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

class AddGradientOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    const absl::StatusOr<float> scale = Scale(c, 1);
    if (!scale.ok()) return scale.status();
    return CallStatus(
        tfwire_table_add_gradient(&tables[0], *scale, Lend(Argument(c, 0).tensor_data())));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireAddGradient").Device(tensorflow::DEVICE_CPU), AddGradientOp);

TFWIRE_TABLES_OP("TfwireTableStep")
    .Input("indices: int64")
    .Input("gradient: float")
    .Input("parameters: float")
    .Attr("rule: string")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

class TableStepOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    const auto indices = Argument(c, 0).unaligned_flat<int64_t>();
    return CallStatus(tfwire_table_step(tables.data(), tables.size(), Text("rule"),
                                        Floats(Argument(c, 2)), indices.data(), indices.size(),
                                        Floats(Argument(c, 1))));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireTableStep").Device(tensorflow::DEVICE_CPU), TableStepOp);

// Only "evict" says what has been evicted. The others give empty tensors there.
TFWIRE_TABLES_OP("TfwireDynamicRead")
    .Input("keys: int64")
    .Output("values: float")
    .Output("evicted_keys: int64")
    .Output("evicted_values: float")
    .Attr("how: {'read', 'peek', 'evict'}")
    .SetShapeFn(UnknownShape);

class DynamicReadOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    const tfwire_table& table = tables[0];
    const auto keys = Argument(c, 0).unaligned_flat<int64_t>();
    tensorflow::TensorShape shape = Argument(c, 0).shape();
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(table.dimension));
    Tensor* output = nullptr;
    TF_RETURN_IF_ERROR(c->allocate_output(0, shape, &output));
    auto values = output->flat<float>();
    const absl::string_view how = Text("how");
    if (how == "evict") {
      tfwire_memory evicted_keys, evicted_values;
      TF_RETURN_IF_ERROR(CallStatus(
          tfwire_dynamic_read_and_evict(table.dynamic, keys.data(), keys.size(), values.data(),
                                        values.size(), &evicted_keys, &evicted_values)));
      Yield(c, 1, evicted_keys);
      Yield(c, 2, evicted_values, table.dimension);
      return absl::OkStatus();
    }
    for (const int unused : {1, 2}) {
      TF_RETURN_IF_ERROR(c->allocate_output(unused, tensorflow::TensorShape({0}), &output));
    }
    const auto read = how == "peek" ? tfwire_dynamic_peek : tfwire_dynamic_read;
    return CallStatus(read(table.dynamic, keys.data(), keys.size(), values.data(), values.size()));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireDynamicRead").Device(tensorflow::DEVICE_CPU), DynamicReadOp);

TFWIRE_TABLES_OP("TfwireDynamicKeys")
    .Output("keys: int64")
    .Attr("since: int >= 0")
    .SetShapeFn(UnknownShape);

class DynamicKeysOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    tfwire_memory keys;
    TF_RETURN_IF_ERROR(
        CallStatus(tfwire_dynamic_keys(tables[0].dynamic, def().attr().at("since").i(), &keys)));
    Yield(c, 0, keys);
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireDynamicKeys").Device(tensorflow::DEVICE_CPU), DynamicKeysOp);

TFWIRE_TABLES_OP("TfwireDynamicExport")
    .Output("keys: int64")
    .Output("values: float")
    .SetShapeFn(UnknownShape);

class DynamicExportOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    tfwire_memory keys, values;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_dynamic_export(tables[0].dynamic, &keys, &values)));
    Yield(c, 0, keys);
    Yield(c, 1, values, tables[0].dimension);
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireDynamicExport").Device(tensorflow::DEVICE_CPU),
                        DynamicExportOp);

TFWIRE_TABLES_OP("TfwireDynamicCount")
    .Output("count: int64")
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

class DynamicCountOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, Views tables) override {
    size_t count = 0;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_dynamic_count(tables[0].dynamic, &count)));
    c->set_output(0, Tensor(static_cast<int64_t>(count)));
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireDynamicCount").Device(tensorflow::DEVICE_CPU), DynamicCountOp);

}  // namespace
}  // namespace tfwire::embedding
