#pragma once

#include <string>
#include <vector>

#include "tensorflow/core/framework/dataset.h"
#include "tensorflow/core/platform/errors.h"

namespace tfwire::data {

// The attributes `output_types` and `output_shapes` of a dataset's op.
struct Outputs {
  absl::Status Read(tensorflow::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("output_types", &types));
    return op->GetAttr("output_shapes", &shapes);
  }

  tensorflow::DataTypeVector types;
  std::vector<tensorflow::PartialTensorShape> shapes;
};

// A dataset with no other as its input, and nothing that keeps its iterator from being saved.
class SourceDataset : public tensorflow::data::DatasetBase {
 public:
  SourceDataset(tensorflow::OpKernelContext* op, const Outputs& outputs)
      : DatasetBase(tensorflow::data::DatasetContext(op)), outputs_(outputs) {}

  const tensorflow::DataTypeVector& output_dtypes() const final { return outputs_.types; }
  const std::vector<tensorflow::PartialTensorShape>& output_shapes() const final {
    return outputs_.shapes;
  }
  std::string DebugString() const final { return type_string(); }
  absl::Status InputDatasets(std::vector<const DatasetBase*>*) const final { return {}; }
  absl::Status CheckExternalState() const final { return {}; }

 private:
  const Outputs outputs_;
};

}  // namespace tfwire::data
