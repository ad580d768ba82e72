#include "data/reader.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "interrupts.h"
#include "pool_buffer.h"
#include "status.h"
#include "tensorflow/core/platform/errors.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire::data {
namespace {

using tensorflow::Tensor;

// Data that comes within this many seconds of Ctrl-C gets Python going by itself. Then a program
// that handles the signal and carries on sees no error.
constexpr double kInterruptGrace = 0.25;

absl::StatusOr<Tensor> Strings(const tensorflow::TensorShape& shape, const char* lengths) {
  Tensor tensor(tensorflow::DT_STRING, shape);
  if (!tensor.IsInitialized()) return absl::ResourceExhaustedError("tfwire: no memory for strings");
  auto strings = tensor.flat<tensorflow::tstring>();
  const char* bytes = lengths + strings.size() * sizeof(uint64_t);
  for (int64_t i = 0; i < strings.size(); ++i) {
    uint64_t size;
    std::memcpy(&size, lengths + i * sizeof size, sizeof size);
    strings(i).assign(bytes, size);
    bytes += size;
  }
  return tensor;
}

absl::StatusOr<Tensor> Adopt(const tfwire_element* element, size_t index,
                             const tfwire_component& component) {
  tensorflow::DataType dtype;
  if (!tensorflow::DataTypeFromString(View(component.dtype), &dtype)) {
    return absl::InternalError(absl::StrCat("tfwire: no dtype ", View(component.dtype)));
  }
  tensorflow::TensorShape shape;
  for (size_t axis = 0; axis < component.rank; ++axis) {
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(component.shape[axis]));
  }
  if (component.len == 0) return Tensor(dtype, shape);
  if (dtype == tensorflow::DT_STRING) return Strings(shape, static_cast<char*>(component.data));
  tfwire_buffer* buffer = nullptr;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_element_keep(element, index, &buffer)));
  return Tensor(dtype, shape, PoolBuffer::Adopt(buffer, component.data, component.len));
}

absl::StatusOr<std::optional<Tensors>> Unpack(Owned<tfwire_element, tfwire_element_free> element) {
  if (element == nullptr) return std::nullopt;
  const tfwire_component* components = nullptr;
  size_t count = 0;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_element_components(element.get(), &components, &count)));
  Tensors tensors(count);
  for (size_t i = 0; i < count; ++i) {
    TF_ASSIGN_OR_RETURN(tensors[i], Adopt(element.get(), i, components[i]));
  }
  return tensors;
}

}  // namespace

absl::StatusOr<Subscriber> NewSubscriber(const std::string& options) {
  tfwire_subscriber* subscriber = nullptr;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_subscriber_new(options.c_str(), &subscriber)));
  return Subscriber(subscriber);
}

absl::StatusOr<Subscriber> StartSubscriber(const std::string& options) {
  TF_ASSIGN_OR_RETURN(Subscriber subscriber, NewSubscriber(options));
  TF_RETURN_IF_ERROR(CallStatus(tfwire_subscriber_start(subscriber.get())));
  WatchInterrupts();
  return subscriber;
}

absl::StatusOr<Signature> NewSignature(const std::string& json) {
  tfwire_signature* signature = nullptr;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_signature_new(json.c_str(), &signature)));
  return Signature(signature);
}

absl::StatusOr<std::optional<Tensors>> Read(const Subscriber& subscriber,
                                            const Signature& signature, double timeout,
                                            tensorflow::CancellationManager* cancellation) {
  const uint64_t interrupts = Interrupts();
  double uninterrupted = 0;
  tfwire_wait wait{timeout, 0, false};
  while (cancellation == nullptr ||
         !(cancellation->IsCancelled() || cancellation->IsCancelling())) {
    tfwire_element* element = nullptr;
    TF_RETURN_IF_ERROR(
        CallStatus(tfwire_subscriber_recv(subscriber.get(), signature.get(), &wait, &element)));
    if (!wait.is_pending) return Unpack({element, {}});

    WatchInterrupts();
    if (Interrupts() == interrupts) uninterrupted = wait.waited;
    if (wait.waited > uninterrupted + kInterruptGrace) {
      return absl::CancelledError("tfwire: the wait for a stream was interrupted");
    }
  }
  return absl::CancelledError("tfwire: the wait for a stream was cancelled");
}

}  // namespace tfwire::data
