#include "collectives/group.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/pending.h"
#include "owned.h"
#include "pool_buffer.h"
#include "status.h"
#include "tensorflow/core/platform/errors.h"

namespace tfwire {
namespace {

using tensorflow::Tensor;

std::string NumpyName(tensorflow::DataType dtype) {
  if (dtype == tensorflow::DT_HALF) return "float16";
  if (dtype == tensorflow::DT_FLOAT) return "float32";
  if (dtype == tensorflow::DT_DOUBLE) return "float64";
  return tensorflow::DataTypeString(dtype);
}

// An op waits this many microseconds on its own thread, which saves two wake-ups if the other ranks
// are there too. If other ops are waiting already, the other ranks are behind, so it does not wait.
uint64_t InlineWait(absl::Span<const Operand> operands) {
  if (AnyRequestIsPending()) return 0;
  uint64_t bytes = 0;
  for (const Operand& operand : operands) bytes += operand.data.len;
  return std::min<uint64_t>(200 + bytes / 2000, 2000);
}

std::string CollectiveName(const GroupCall& call, size_t index, size_t count) {
  if (call.labels.size() == count) return absl::StrCat(call.name, " ", call.labels[index]);
  // With their number, so that lists of different lengths match in no part.
  return count == 1 ? call.name : absl::StrCat(call.name, " [", index + 1, " of ", count, "]");
}

absl::Status WithLostRanks(absl::Status status) {
  tfwire_place place;
  if (status.ok() || tfwire_world_place(&place) != TFWIRE_OK) return status;
  std::vector<size_t> ranks(place.size);
  size_t count = 0;
  tfwire_world_lost_ranks(ranks.data(), ranks.size(), &count);
  ranks.resize(std::min(count, ranks.size()));
  const std::string list = absl::StrJoin(ranks, " ");
  if (count > 0) status.SetPayload("tfwire/lost_ranks", absl::Cord(absl::string_view(list)));
  return status;
}

absl::StatusOr<GroupResult> Take(const GroupRequest& request,
                                 const tensorflow::DataTypeVector& dtypes) {
  GroupResult result;
  for (size_t i = 0; i < dtypes.size(); ++i) {
    const tfwire_outcome* outcome = nullptr;
    TF_RETURN_IF_ERROR(
        WithLostRanks(CallStatus(tfwire_group_request_take(request.get(), i, &outcome))));
    auto buffer = PoolBuffer::Adopt(outcome->buffer, outcome->data, outcome->len);
    const absl::InlinedVector<int64_t, 8> sizes(outcome->shape,
                                                outcome->shape + outcome->shape_len);
    tensorflow::TensorShape shape;
    TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(sizes, &shape));
    result.tensors.emplace_back(dtypes[i], std::move(shape), std::move(buffer));
    result.counts.assign(outcome->counts, outcome->counts + outcome->counts_len);
  }
  return result;
}

// `submit` takes the collectives and a place for their request.
template <typename Function>
absl::StatusOr<GroupRequest> SubmitBy(const GroupCall& call, absl::Span<const Operand> operands,
                                      Function submit) {
  const size_t count = operands.size();
  absl::InlinedVector<std::string, 1> names(count), dtypes(count);
  absl::InlinedVector<tfwire_collective, 1> collectives(count);
  for (size_t i = 0; i < count; ++i) {
    const Operand& operand = operands[i];
    names[i] = CollectiveName(call, i, count);
    dtypes[i] = NumpyName(operand.dtype);

    tfwire_collective& collective = collectives[i];
    collective.name = names[i].c_str();
    collective.operation = call.operation;
    collective.reduction = call.reduction;
    collective.arguments = call.arguments.data();
    collective.arguments_len = call.arguments.size();
    collective.dtype = dtypes[i].c_str();
    collective.shape = operand.shape.data();
    collective.shape_len = operand.shape.size();
    collective.data = operand.data;
    collective.is_blocking = call.is_blocking;
    if (operand.owner != nullptr) {
      collective.release = [](void* held) { delete static_cast<Tensor*>(held); };
      collective.release_context = new Tensor(*operand.owner);
    }
  }
  tfwire_group_request* request = nullptr;
  TF_RETURN_IF_ERROR(CallStatus(submit(collectives.data(), &request)));
  return GroupRequest(request, tfwire_group_request_free);
}

}  // namespace

std::string MatchName(const std::string& node, const std::string& key, bool is_keyed_by_depth) {
  char* name = nullptr;
  // Only a key that is not UTF-8 fails, and then its collective reports that.
  if (tfwire_match_name(node.c_str(), key.c_str(), is_keyed_by_depth, &name) != TFWIRE_OK)
    return key;
  return Owned<char, tfwire_report_free>(name).get();
}

absl::StatusOr<GroupRequest> Submit(const Group& group, const GroupCall& call,
                                    absl::Span<const Operand> operands,
                                    const tfwire_output* outputs) {
  return SubmitBy(call, operands, [&](auto* collectives, auto** request) {
    return tfwire_group_submit(group.get(), collectives, outputs, operands.size(),
                               InlineWait(operands), request);
  });
}

absl::StatusOr<GroupRequest> SubmitOnGpu(const Group& group, const GroupCall& call,
                                         absl::Span<const Operand> operands,
                                         const tfwire_gpu_output* outputs, void* stream) {
  return SubmitBy(call, operands, [&](auto* collectives, auto** request) {
    return tfwire_group_submit_on_gpu(group.get(), collectives, outputs, operands.size(), stream, 0,
                                      request);
  });
}

absl::StatusOr<std::vector<int64_t>> TakeCounts(const GroupRequest& request, size_t count) {
  std::vector<int64_t> counts;
  for (size_t i = 0; i < count; ++i) {
    const tfwire_outcome* outcome = nullptr;
    TF_RETURN_IF_ERROR(
        WithLostRanks(CallStatus(tfwire_group_request_take(request.get(), i, &outcome))));
    counts.assign(outcome->counts, outcome->counts + outcome->counts_len);
    tfwire_buffer_free(outcome->buffer);
  }
  return counts;
}

void RunOn(const Group& group, const GroupCall& call, absl::Span<const Tensor> tensors,
           tensorflow::CancellationManager* cancellation, GroupCallback done) {
  if (cancellation != nullptr && cancellation->IsCancelling()) {
    return done(absl::CancelledError("tfwire: the collective was cancelled"));
  }
  absl::InlinedVector<Operand, 1> operands;
  tensorflow::DataTypeVector dtypes;
  for (const Tensor& tensor : tensors) {
    const auto sizes = tensor.shape().dim_sizes();
    operands.push_back(
        {tensor.dtype(), {sizes.begin(), sizes.end()}, Lend(tensor.tensor_data()), &tensor});
    dtypes.push_back(tensor.dtype());
  }
  const absl::StatusOr<GroupRequest> request = Submit(group, call, operands, nullptr);
  if (!request.ok()) return done(request.status());
  if (tfwire_group_request_test(request->get())) return done(Take(*request, dtypes));
  WhenComplete(*request, cancellation, [request = *request, dtypes, done = std::move(done)] {
    done(Take(request, dtypes));
  });
}

}  // namespace tfwire
