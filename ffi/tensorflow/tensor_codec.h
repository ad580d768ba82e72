// Host tensors as a description and bytes.
//
// The description is 64-bit integers: the encoding, the dtype, and then the dimensions.
#pragma once

#include <functional>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "tensorflow/core/framework/tensor.h"
#include "tfwire.h"

namespace tfwire {

// Whether a tensor of this type travels as its own memory, with no encoding.
bool IsPlain(tensorflow::DataType dtype);

// Answers `request`. A plain tensor is not copied; `released` is called once it is no longer read.
void ReplyWithTensor(tfwire_request* request, const tensorflow::Tensor& tensor,
                     std::function<void()> released = nullptr);

// Answers `request` with a tensor on a branch that was not taken.
void ReplyDead(tfwire_request* request);

// A tensor that has been fetched, before it is decoded.
class Parcel {
 public:
  // Takes over the buffer of a fetch that has succeeded.
  explicit Parcel(const tfwire_result& result);

  bool is_dead() const;
  // Whether `Open` takes next to no time.
  bool is_plain() const;
  // It lets go of the buffer, so that the next op can use the tensor's memory for its output.
  absl::StatusOr<tensorflow::Tensor> Open() &&;

 private:
  absl::InlinedVector<int64_t, 8> description_;
  tensorflow::Tensor bytes_;
};

}  // namespace tfwire
