// A stream's elements as TensorFlow's tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "owned.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/tensor.h"
#include "tfwire.h"

namespace tfwire::data {

using Subscriber = Owned<tfwire_subscriber, tfwire_subscriber_free>;
using Signature = Owned<tfwire_signature, tfwire_signature_free>;
using Tensors = std::vector<tensorflow::Tensor>;

// It opens no socket, but keeps the stream open once another has.
absl::StatusOr<Subscriber> NewSubscriber(const std::string& options);
absl::StatusOr<Subscriber> StartSubscriber(const std::string& options);
absl::StatusOr<Signature> NewSignature(const std::string& json);

// Waits for the next element, which is nothing at the end. A negative `timeout` is none.
absl::StatusOr<std::optional<Tensors>> Read(const Subscriber& subscriber,
                                            const Signature& signature, double timeout,
                                            tensorflow::CancellationManager* cancellation);

}  // namespace tfwire::data
