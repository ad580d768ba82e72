// The question or the answer of a call: a note and tensors.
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

  std::string note;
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

  std::string note;
  std::vector<ReceivedTensor> tensors;
};

// Answers a peer's call, or fails it.
void Answer(tfwire_call* call, absl::StatusOr<Outgoing> answer);

}  // namespace tfwire
