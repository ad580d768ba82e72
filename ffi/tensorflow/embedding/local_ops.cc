// The ops on one rank's own part of a table. Python sets their shapes.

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
    .Output("shard: float")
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
    tfwire_memory shard;
    OP_REQUIRES_OK(c, CallStatus(tfwire_table_make_shard(number("rows"), number("dimension"),
                                                         number("owner"), number("rank"),
                                                         number("size"), initializer, &shard)));
    Yield(c, 0, shard, number("dimension"));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireMakeShard").Device(tensorflow::DEVICE_CPU), MakeShardOp);

// An op on the first of its tables.
class TableOp : public tensorflow::OpKernel {
 public:
  explicit TableOp(OpKernelConstruction* c) : OpKernel(c), tables_(c) {}
  void Compute(OpKernelContext* c) final {
    OP_REQUIRES_OK(c, tables_.UseFirst(c, [&](const tfwire_table& it) { return Use(c, it); }));
  }

 protected:
  const Tensor& Argument(OpKernelContext* c, int index) const {
    return c->input(tables_.size() + index);
  }

 private:
  virtual absl::Status Use(OpKernelContext* c, const tfwire_table& table) = 0;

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
  absl::Status Use(OpKernelContext* c, const tfwire_table& table) override {
    const auto indices = Argument(c, 0).unaligned_flat<int64_t>();
    const auto values = Argument(c, 1).unaligned_flat<float>();
    const auto scale = Argument(c, 2).unaligned_flat<float>();
    if (scale.size() != 1) return absl::InvalidArgumentError("tfwire: the rate must be one number");
    return CallStatus(tfwire_table_update(&table, def().attr().at("how").s().c_str(), scale(0),
                                          indices.data(), indices.size(), values.data(),
                                          values.size()));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireTableUpdate").Device(tensorflow::DEVICE_CPU), TableUpdateOp);

TFWIRE_TABLES_OP("TfwireDynamicRead")
    .Input("keys: int64")
    .Output("values: float")
    .SetShapeFn(UnknownShape);

class DynamicReadOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, const tfwire_table& table) override {
    const auto keys = Argument(c, 0).unaligned_flat<int64_t>();
    tensorflow::TensorShape shape = Argument(c, 0).shape();
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(table.dimension));
    Tensor* values = nullptr;
    TF_RETURN_IF_ERROR(c->allocate_output(0, shape, &values));
    return CallStatus(tfwire_dynamic_read(table.dynamic, keys.data(), keys.size(),
                                          values->flat<float>().data(), values->NumElements()));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireDynamicRead").Device(tensorflow::DEVICE_CPU), DynamicReadOp);

TFWIRE_TABLES_OP("TfwireDynamicExport")
    .Output("keys: int64")
    .Output("values: float")
    .SetShapeFn(UnknownShape);

class DynamicExportOp final : public TableOp {
  using TableOp::TableOp;
  absl::Status Use(OpKernelContext* c, const tfwire_table& table) override {
    tfwire_memory keys, values;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_dynamic_export(table.dynamic, &keys, &values)));
    Yield(c, 0, keys);
    Yield(c, 1, values, table.dimension);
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
  absl::Status Use(OpKernelContext* c, const tfwire_table& table) override {
    size_t count = 0;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_dynamic_count(table.dynamic, &count)));
    c->set_output(0, Tensor(static_cast<int64_t>(count)));
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfwireDynamicCount").Device(tensorflow::DEVICE_CPU), DynamicCountOp);

}  // namespace
}  // namespace tfwire::embedding
