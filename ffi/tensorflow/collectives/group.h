// Collectives on TensorFlow's tensors.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/tensor.h"
#include "tfwire.h"

namespace tfwire {

using Group = std::shared_ptr<tfwire_group>;

inline Group AdoptGroup(tfwire_group* group) { return {group, tfwire_group_free}; }

// What to do with some tensors. The words are those of `tfwire_collective`.
struct GroupCall {
  std::string name;
  const char* operation = "";
  const char* reduction = "";
  std::vector<int64_t> arguments;
  bool is_blocking = false;
  // How long the caller's thread waits for the end, yielding, so as to go on with the step itself.
  std::chrono::microseconds linger{0};
};

struct GroupResult {
  std::vector<tensorflow::Tensor> tensors;
  // Of the last tensor.
  std::vector<int64_t> counts;
};

// Starts a collective for each of `tensors`, which are in host memory, and calls `done` after all.
// `cancellation` may be null.
void RunOn(const Group& group, const GroupCall& call, absl::Span<const tensorflow::Tensor> tensors,
           tensorflow::CancellationManager* cancellation,
           std::function<void(absl::StatusOr<GroupResult>)> done);

}  // namespace tfwire
