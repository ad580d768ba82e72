#include "tensor_codec.h"

#include <cstring>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "counted.h"
#include "offload.h"
#include "pool_buffer.h"
#include "status.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/tensor.pb.h"

namespace tfwire {
namespace {

using tensorflow::Tensor;
using tensorflow::tstring;

enum Encoding : int64_t {
  kDead = 0,
  kPlain = 1,
  // A counted list. A TensorProto would stop at 2 GB.
  kStrings = 2,
  kProto = 3,
};
constexpr size_t kFirstDimension = 2;

// What a reply keeps until tfwire has let go of it.
struct HeldReply {
  static void Release(void* held) {
    auto released = std::move(static_cast<HeldReply*>(held)->released);
    // First: while the tensor is shared, an update of its variable copies all of it.
    delete static_cast<HeldReply*>(held);
    if (released) released();
  }

  Encoded encoded;
  std::function<void()> released;
};

void Reply(tfwire_request* request, absl::StatusOr<Encoded> encoded,
           std::function<void()> released) {
  if (!encoded.ok()) {
    Fail(request, encoded.status());
    if (released) released();
    return;
  }
  auto* held = new HeldReply{*std::move(encoded), std::move(released)};
  const tfwire_part part = held->encoded.Lend();
  tfwire_request_reply(request, part.meta, part.data, HeldReply::Release, held);
}

Description DescriptionIn(tfwire_bytes meta) {
  Description description(meta.len / sizeof(int64_t));
  std::memcpy(description.data(), meta.data, description.size() * sizeof(int64_t));
  return description;
}

std::optional<Layout> LayoutOf(absl::Span<const int64_t> description) {
  tensorflow::TensorShape shape;
  if (description.size() < kFirstDimension || !tensorflow::DataType_IsValid(description[1]) ||
      !tensorflow::TensorShape::BuildTensorShape(description.subspan(kFirstDimension), &shape)
           .ok()) {
    return std::nullopt;
  }
  return Layout{static_cast<tensorflow::DataType>(description[1]), std::move(shape)};
}

bool IsPlainOfSize(const Layout& layout, size_t len) {
  const size_t element = IsPlain(layout.dtype) ? tensorflow::DataTypeSize(layout.dtype) : 0;
  return element > 0 && len % element == 0 &&
         len / element == static_cast<size_t>(layout.shape.num_elements());
}

std::string EncodeStrings(const Tensor& tensor) {
  const auto strings = tensor.flat<tstring>();
  size_t most = 0;
  for (int64_t i = 0; i < strings.size(); ++i) {
    most += tensorflow::core::kMaxVarint64Bytes + strings(i).size();
  }
  std::string encoded;
  encoded.reserve(most);
  for (int64_t i = 0; i < strings.size(); ++i) {
    PutCounted(&encoded, strings(i));
  }
  return encoded;
}

bool DecodeStrings(absl::string_view encoded, const tensorflow::TensorShape& shape,
                   Tensor* tensor) {
  if (static_cast<uint64_t>(shape.num_elements()) > encoded.size()) return false;
  *tensor = Tensor(tensorflow::DT_STRING, shape);
  if (!tensor->IsInitialized()) return false;
  auto strings = tensor->flat<tstring>();
  for (int64_t i = 0; i < strings.size(); ++i) {
    const auto bytes = TakeCounted(&encoded);
    if (!bytes) return false;
    strings(i).assign(bytes->data(), bytes->size());
  }
  return encoded.empty();
}

}  // namespace

bool IsPlain(tensorflow::DataType dtype) {
  return tensorflow::DataTypeCanUseMemcpy(dtype) && tensorflow::DataTypeSize(dtype) > 0;
}

tfwire_part Encoded::Lend() const {
  return {{description.data(), description.size() * sizeof(int64_t)},
          tfwire::Lend(copy.empty() ? tensor.tensor_data() : copy)};
}

absl::StatusOr<Encoded> Encode(const Tensor& tensor) {
  Encoded encoded{{kPlain, tensor.dtype()}, {}, {}};
  for (const auto dimension : tensor.shape()) encoded.description.push_back(dimension.size);
  if (IsPlain(tensor.dtype())) {
    encoded.tensor = tensor;
  } else if (tensor.dtype() == tensorflow::DT_STRING) {
    encoded.description[0] = kStrings;
    encoded.copy = EncodeStrings(tensor);
  } else {
    tensorflow::TensorProto proto;
    tensor.AsProtoTensorContent(&proto);
    if (proto.ByteSizeLong() > std::numeric_limits<int>::max()) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a ", tensorflow::DataTypeString(tensor.dtype()), " tensor encodes to ",
                       proto.ByteSizeLong(), " bytes, and a protocol buffer holds 2 GB"));
    }
    encoded.description[0] = kProto;
    encoded.copy = proto.SerializeAsString();
  }
  return encoded;
}

void ReplyWithTensor(tfwire_request* request, const Tensor& tensor,
                     std::function<void()> released) {
  if (IsPlain(tensor.dtype())) return Reply(request, Encode(tensor), std::move(released));
  Offload([=] { Reply(request, Encode(tensor), released); });
}

void ReplyWithDeviceTensor(tfwire_request* request, Tensor tensor, tfwire_segment memory,
                           std::function<void()> released) {
  auto* held = new HeldReply{*Encode(Tensor(std::move(tensor))), std::move(released)};
  tfwire_request_reply_from(request, held->encoded.Lend().meta, memory, HeldReply::Release, held);
}

std::optional<Layout> PlainLayout(tfwire_bytes meta, size_t len) {
  const Description description = DescriptionIn(meta);
  const std::optional<Layout> layout = LayoutOf(description);
  return layout && description[0] == kPlain && IsPlainOfSize(*layout, len) ? layout : std::nullopt;
}

void ReplyDead(tfwire_request* request) { Reply(request, Encoded{{kDead}, {}, {}}, nullptr); }

ReceivedTensor::ReceivedTensor(const tfwire_result& result)
    : description_(DescriptionIn(result.meta)),
      bytes_(tensorflow::DT_UINT8, {static_cast<int64_t>(result.len)},
             PoolBuffer::Adopt(result.buffer, result.data, result.len)) {}

bool ReceivedTensor::is_dead() const { return !description_.empty() && description_[0] == kDead; }

bool ReceivedTensor::is_plain() const { return !description_.empty() && description_[0] == kPlain; }

absl::StatusOr<Tensor> ReceivedTensor::Open() && {
  const std::optional<Layout> layout = LayoutOf(description_);
  if (!layout) return Malformed("tensor");
  const auto& [dtype, shape] = *layout;
  Tensor owner = std::move(bytes_);
  const absl::string_view bytes = owner.tensor_data();
  Tensor tensor;
  switch (description_[0]) {
    case kPlain:
      if (!IsPlainOfSize(*layout, bytes.size())) break;
      return Tensor(dtype, shape, tensorflow::DMAHelper::buffer(&owner));
    case kStrings:
      if (DecodeStrings(bytes, shape, &tensor)) return tensor;
      break;
    case kProto:
      if (tensorflow::TensorProto proto; proto.ParseFromString(bytes) && tensor.FromProto(proto)) {
        return tensor;
      }
      return absl::InvalidArgumentError(absl::StrCat("tfwire: TensorFlow cannot decode this ",
                                                     tensorflow::DataTypeString(dtype), " tensor"));
  }
  return Malformed("tensor");
}

}  // namespace tfwire
