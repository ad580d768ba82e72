// Host tensors as a description and bytes.
//
// The description is 64-bit integers: the encoding, the dtype, and then the dimensions.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "tensorflow/core/framework/tensor.h"
#include "tfwire.h"

namespace tfwire {

using Description = absl::InlinedVector<int64_t, 8>;

// Whether a tensor of this type travels as its own memory, with no encoding.
bool IsPlain(tensorflow::DataType dtype);

// A tensor that is ready to be sent.
struct Encoded {
  tfwire_part Lend() const;

  Description description;
  // The bytes are the first of these that has any.
  std::string copy;
  tensorflow::Tensor tensor;
};

// A plain tensor is not copied.
absl::StatusOr<Encoded> Encode(const tensorflow::Tensor& tensor);

// Answers `request`. A plain tensor is not copied; `released` is called once it is no longer read.
void ReplyWithTensor(tfwire_request* request, const tensorflow::Tensor& tensor,
                     std::function<void()> released = nullptr);

// The same for a plain tensor that is in `memory`, a device's.
void ReplyWithDeviceTensor(tfwire_request* request, tensorflow::Tensor tensor,
                           tfwire_segment memory, std::function<void()> released);

struct Layout {
  tensorflow::DataType dtype;
  tensorflow::TensorShape shape;
};

// What `meta` describes, if that is a plain tensor of `len` bytes.
std::optional<Layout> PlainLayout(tfwire_bytes meta, size_t len);

// Answers `request` with a tensor on a branch that was not taken.
void ReplyDead(tfwire_request* request);

// A tensor that has been fetched, before it is decoded.
class ReceivedTensor {
 public:
  // Takes over the buffer of a fetch that has succeeded.
  explicit ReceivedTensor(const tfwire_result& result);

  absl::Span<const int64_t> description() const { return description_; }
  absl::string_view bytes() const { return bytes_.tensor_data(); }
  bool is_dead() const;
  // Whether `Open` takes next to no time.
  bool is_plain() const;
  // It lets go of the buffer, so that the next op can use the tensor's memory for its output.
  absl::StatusOr<tensorflow::Tensor> Open() &&;

 private:
  Description description_;
  tensorflow::Tensor bytes_;
};

}  // namespace tfwire
