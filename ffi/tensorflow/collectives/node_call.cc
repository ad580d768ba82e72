#include "collectives/node_call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "status.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace tfwire {

NodeCall::NodeCall(const tensorflow::NodeDef& node) {
  const auto read = [&](const char* name, auto* value) { TryGetNodeAttr(node, name, value); };
  std::vector<int64_t> members;
  bool is_keyed_by_depth = false;
  read("key", &key);
  read("operation", &operation);
  read("reduction", &reduction);
  read("labels", &labels);
  read("ranks", &members);
  read("is_blocking", &is_blocking);
  read("is_keyed_by_depth", &is_keyed_by_depth);
  read("is_keyed_by_iteration", &is_keyed_by_iteration);
  read("items", &items);
  read("aliases", &aliases);
  read("complaint", &complaint);
  ranks.assign(members.begin(), members.end());
  key = MatchName(node.name(), key, is_keyed_by_depth);
}

absl::StatusOr<Group> NodeCall::FindGroup() const {
  tfwire_group* group = nullptr;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_world_group(ranks.data(), ranks.size(), &group)));
  return AdoptGroup(group);
}

GroupCall NodeCall::ForCollective(absl::Span<const int64_t> arguments) const {
  GroupCall call{key, operation.c_str(), reduction.c_str(), {}, is_blocking, labels};
  call.arguments.assign(arguments.begin(), arguments.end());
  return call;
}

GroupCall NodeCall::ForKernel(tensorflow::OpKernelContext* c) const {
  const auto arguments = c->input(c->num_inputs() - 1).unaligned_flat<int64_t>();
  GroupCall call = ForCollective({arguments.data(), static_cast<size_t>(arguments.size())});
  call.name = KeyIn(c);
  return call;
}

std::string NodeCall::KeyIn(const tensorflow::OpKernelContext* c) const {
  return is_keyed_by_iteration ? absl::StrCat(key, " #", c->frame_iter().iter_id) : key;
}

absl::Status SetCounts(tensorflow::OpKernelContext* c, absl::Span<const int64_t> counts) {
  tensorflow::Tensor* output = nullptr;
  const int64_t size = counts.size();
  TF_RETURN_IF_ERROR(c->allocate_output(c->num_outputs() - 1, {size}, &output));
  std::copy(counts.begin(), counts.end(), output->flat<int64_t>().data());
  return absl::OkStatus();
}

absl::Status NodeCall::Compare(const std::string& name,
                               tensorflow::CancellationManager* cancellation) const {
  const absl::StatusOr<Group> group = FindGroup();
  TF_RETURN_IF_ERROR(group.status());
  StepWait wait(cancellation);
  const tfwire_exchange exchange{group->get(), name.c_str(), false, StepWait::IsCancelled, &wait};
  return CallStatus(
      tfwire_group_compare(&exchange, items.c_str(), aliases.c_str(), complaint.c_str()));
}

}  // namespace tfwire
