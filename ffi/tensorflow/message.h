// The request or the response of a call: a header and tensors.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor_codec.h"
#include "tensorflow/core/platform/protobuf.h"
#include "tfwire.h"

namespace tfwire {

struct Outgoing {
  // A protocol buffer, with the contents of its large tensors taken out to travel as tensors.
  static absl::StatusOr<Outgoing> Of(tensorflow::protobuf::Message* message);
  // The same, at the cost of a copy if there are any.
  static absl::StatusOr<Outgoing> Of(const tensorflow::protobuf::Message& message);

  absl::Status Add(const tensorflow::Tensor& tensor);
  // The message keeps all of this until it is released.
  tfwire_message Lend() &&;

  std::string header;
  std::vector<Encoded> tensors;
};

struct Incoming {
  // Takes over the buffers.
  explicit Incoming(const tfwire_received& received);

  // Whether opening the tensors takes next to no time.
  bool is_plain() const;
  // Undoes `Outgoing::Of`.
  absl::Status Into(tensorflow::protobuf::Message* message) &&;
  // Undoes `Outgoing::Add`.
  absl::StatusOr<std::vector<tensorflow::Tensor>> OpenTensors() &&;

  std::string header;
  std::vector<ReceivedTensor> tensors;
};

// Responds to a peer's call, or fails it.
void Respond(tfwire_call* call, absl::StatusOr<Outgoing> response);

}  // namespace tfwire
