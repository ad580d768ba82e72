// What a node of TfwireCollective or TfwireCompare asks for, whether TensorFlow or XLA runs it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "collectives/group.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tfwire {

struct NodeCall {
  explicit NodeCall(const tensorflow::NodeDef& node);

  absl::StatusOr<Group> FindGroup() const;

  // It points into this.
  GroupCall ForCollective(absl::Span<const int64_t> arguments) const;

  // The same for a kernel, whose last input has the arguments, in host memory.
  GroupCall ForKernel(tensorflow::OpKernelContext* c) const;

  // What a kernel's call is matched by.
  std::string KeyIn(const tensorflow::OpKernelContext* c) const;

  // Waits for the other ranks. `cancellation` may be null.
  absl::Status Compare(const std::string& name,
                       tensorflow::CancellationManager* cancellation) const;

  std::string key;
  std::string operation;
  std::string reduction;
  std::vector<std::string> labels;
  std::vector<size_t> ranks;
  bool is_blocking = false;
  bool is_keyed_by_iteration = false;
  std::string items;
  std::string aliases;
  std::string complaint;
};

// Sets the last output of a kernel of TfwireCollective.
absl::Status SetCounts(tensorflow::OpKernelContext* c, absl::Span<const int64_t> counts);

}  // namespace tfwire
