// Collectives on TensorFlow's tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "collectives/pending.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/tensor.h"
#include "tfwire.h"

namespace tfwire {

using Group = std::shared_ptr<tfwire_group>;

inline Group AdoptGroup(tfwire_group* group) { return {group, tfwire_group_free}; }

// As `tfwire_match_name`.
std::string MatchName(const std::string& node, const std::string& key, bool is_keyed_by_depth);

// What to do with some tensors. The words are those of `tfwire_collective`.
struct GroupCall {
  std::string name;
  const char* operation = "";
  const char* reduction = "";
  std::vector<int64_t> arguments;
  bool is_blocking = false;
  // What tells the tensors apart, if not their places in the list.
  absl::Span<const std::string> labels = {};
};

struct Operand {
  tensorflow::DataType dtype;
  absl::InlinedVector<size_t, 8> shape;
  tfwire_bytes data;
  // Kept for as long as `data` is read. Without one, the caller keeps that until the end.
  const tensorflow::Tensor* owner;
};

// Starts a collective for each operand, and waits briefly for them. `outputs` may be null.
absl::StatusOr<GroupRequest> Submit(const Group& group, const GroupCall& call,
                                    absl::Span<const Operand> operands,
                                    const tfwire_output* outputs);

// The same for operands on a GPU, after the work on its `stream`. It does not wait.
absl::StatusOr<GroupRequest> SubmitOnGpu(const Group& group, const GroupCall& call,
                                         absl::Span<const Operand> operands,
                                         const tfwire_gpu_output* outputs, void* stream);

// Takes the outcomes of `count` collectives that had outputs, and gives the counts of the last.
absl::StatusOr<std::vector<int64_t>> TakeCounts(const GroupRequest& request, size_t count);

struct GroupResult {
  std::vector<tensorflow::Tensor> tensors;
  // Of the last tensor.
  std::vector<int64_t> counts;
};

using GroupCallback = std::function<void(absl::StatusOr<GroupResult>)>;

// Starts a collective for each of `tensors`, which are in host memory, and calls `done` after all:
// inside this call, if the other ranks are there too. `cancellation` may be null.
void RunOn(const Group& group, const GroupCall& call, absl::Span<const tensorflow::Tensor> tensors,
           tensorflow::CancellationManager* cancellation, GroupCallback done);

}  // namespace tfwire
