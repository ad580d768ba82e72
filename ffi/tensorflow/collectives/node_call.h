// What a node of TfwireCollective or TfwireCompare asks for, whether TensorFlow or XLA runs it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "collectives/group.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace tfwire {

struct NodeCall {
  explicit NodeCall(const tensorflow::NodeDef& node);

  absl::StatusOr<Group> FindGroup() const;

  // It points into this.
  GroupCall ForCollective(absl::Span<const int64_t> arguments) const;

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

}  // namespace tfwire
