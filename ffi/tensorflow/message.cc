#include "message.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "status.h"
#include "tensorflow/core/framework/tensor.pb.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire {
namespace {

using tensorflow::TensorProto;
using tensorflow::protobuf::FieldDescriptor;
using tensorflow::protobuf::Message;

// A smaller tensor stays in its protocol buffer.
constexpr size_t kLargeContent = 4 << 10;

// In an order that both sides agree on, which leaves out maps.
void FindTensors(Message* message, std::vector<TensorProto*>* found) {
  if (message->GetDescriptor() == TensorProto::descriptor()) {
    return found->push_back(static_cast<TensorProto*>(message));
  }
  const auto* reflection = message->GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection->ListFields(*message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE || field->is_map()) continue;
    if (!field->is_repeated()) FindTensors(reflection->MutableMessage(message, field), found);
    for (int i = 0; field->is_repeated() && i < reflection->FieldSize(*message, field); ++i) {
      FindTensors(reflection->MutableRepeatedMessage(message, field, i), found);
    }
  }
}

}  // namespace

absl::StatusOr<Outgoing> Outgoing::Of(Message* message) {
  std::vector<TensorProto*> found;
  if (message->ByteSizeLong() >= kLargeContent) FindTensors(message, &found);
  Outgoing outgoing;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i]->tensor_content().size() < kLargeContent) continue;
    Encoded& content = outgoing.tensors.emplace_back();
    content.description = {static_cast<int64_t>(i)};
    content.copy.swap(*found[i]->mutable_tensor_content());
  }
  if (const size_t size = message->ByteSizeLong(); size > std::numeric_limits<int>::max()) {
    return absl::ResourceExhaustedError(absl::StrCat("tfwire: without its tensors, a ",
                                                     message->GetTypeName(), " has ", size,
                                                     " bytes, and a protocol buffer holds 2 GB"));
  }
  outgoing.header = message->SerializeAsString();
  return outgoing;
}

absl::StatusOr<Outgoing> Outgoing::Of(const Message& message) {
  if (message.ByteSizeLong() < kLargeContent) return Outgoing{message.SerializeAsString(), {}};
  const std::unique_ptr<Message> copy(message.New());
  copy->CopyFrom(message);
  return Of(copy.get());
}

absl::Status Outgoing::Add(const tensorflow::Tensor& tensor) {
  TF_ASSIGN_OR_RETURN(tensors.emplace_back(), Encode(tensor));
  return absl::OkStatus();
}

tfwire_message Outgoing::Lend() && {
  struct Held {
    Outgoing message;
    std::vector<tfwire_part> parts;
  };
  auto* held = new Held{std::move(*this), {}};
  for (const Encoded& tensor : held->message.tensors) held->parts.push_back(tensor.Lend());
  return {tfwire::Lend(held->message.header), held->parts.data(), held->parts.size(),
          [](void* held) { delete static_cast<Held*>(held); }, held};
}

Incoming::Incoming(const tfwire_received& received)
    : header(View(received.head.meta)),
      tensors(received.tensors, received.tensors + received.count) {}

bool Incoming::is_plain() const {
  return std::all_of(tensors.begin(), tensors.end(), [](const auto& it) { return it.is_plain(); });
}

absl::Status Incoming::Into(Message* message) && {
  if (!message->ParseFromString(header)) return Malformed(message->GetTypeName());
  std::vector<TensorProto*> found;
  if (!tensors.empty()) FindTensors(message, &found);
  for (const ReceivedTensor& content : std::exchange(tensors, {})) {
    const auto place = content.description();
    if (place.size() != 1 || static_cast<size_t>(place[0]) >= found.size()) {
      return Malformed(message->GetTypeName());
    }
    found[place[0]]->mutable_tensor_content()->assign(content.bytes());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<tensorflow::Tensor>> Incoming::OpenTensors() && {
  std::vector<tensorflow::Tensor> opened;
  for (ReceivedTensor& received : tensors) {
    TF_ASSIGN_OR_RETURN(opened.emplace_back(), std::move(received).Open());
  }
  return opened;
}

void Respond(tfwire_call* call, absl::StatusOr<Outgoing> response) {
  if (!response.ok()) return Fail(call, response.status());
  tfwire_call_answer(call, std::move(*response).Lend());
}

}  // namespace tfwire
