#include "collectives/group.h"

#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "pool_buffer.h"
#include "status.h"

namespace tfwire {
namespace {

using tensorflow::Tensor;

std::string NumpyName(tensorflow::DataType dtype) {
  if (dtype == tensorflow::DT_HALF) return "float16";
  if (dtype == tensorflow::DT_FLOAT) return "float32";
  if (dtype == tensorflow::DT_DOUBLE) return "float64";
  return tensorflow::DataTypeString(dtype);
}

// The collectives of one `RunOn`. Each holds a reference, and so does the call that starts them.
class Flight {
 public:
  Flight(size_t count, tensorflow::CancellationManager* cancellation,
         std::function<void(absl::StatusOr<GroupResult>)> done)
      : cancellation_(cancellation), done_(std::move(done)) {
    result_.tensors.resize(count);
  }

  ~Flight() {
    // Without waiting, since this may be running inside the cancellation.
    if (token_) cancellation_->TryDeregisterCallback(*token_);
    status_.ok() ? done_(std::move(result_)) : done_(status_);
  }

  void CancelWithTheStep(const Group& group, uint64_t first_id) {
    if (cancellation_ == nullptr) return;
    const auto cancel = [group, first_id, count = result_.tensors.size()] {
      for (size_t i = 0; i < count; ++i) tfwire_group_cancel(group.get(), first_id + i);
    };
    token_ = cancellation_->get_cancellation_token();
    if (!cancellation_->RegisterCallback(*token_, cancel)) cancel();
  }

  void Fail(const absl::Status& status) {
    std::lock_guard lock(mutex_);
    status_.Update(status);
  }

  void Land(size_t index, tensorflow::DataType dtype, const tfwire_outcome& outcome) {
    if (outcome.status != TFWIRE_OK) {
      return Fail({static_cast<absl::StatusCode>(outcome.status),
                   absl::StrCat("tfwire: ", View(outcome.message))});
    }
    auto buffer = PoolBuffer::Adopt(outcome.buffer, outcome.data, outcome.len);
    const absl::InlinedVector<int64_t, 8> sizes(outcome.shape, outcome.shape + outcome.shape_len);
    tensorflow::TensorShape shape;
    if (absl::Status built = tensorflow::TensorShape::BuildTensorShape(sizes, &shape);
        !built.ok()) {
      return Fail(built);
    }
    result_.tensors[index] = Tensor(dtype, std::move(shape), std::move(buffer));
    if (index + 1 == result_.tensors.size()) {
      result_.counts.assign(outcome.counts, outcome.counts + outcome.counts_len);
    }
  }

 private:
  tensorflow::CancellationManager* const cancellation_;
  const std::function<void(absl::StatusOr<GroupResult>)> done_;
  std::optional<tensorflow::CancellationToken> token_;
  GroupResult result_;
  std::mutex mutex_;
  absl::Status status_;
};

struct Passenger {
  std::shared_ptr<Flight> flight;
  size_t index;
  tensorflow::DataType dtype;

  static void Landed(void* context, const tfwire_outcome* outcome) {
    const std::unique_ptr<Passenger> self(static_cast<Passenger*>(context));
    self->flight->Land(self->index, self->dtype, *outcome);
  }
};

// What a `tfwire_collective` points to while it is started.
struct Luggage {
  std::string name;
  std::string dtype;
  absl::InlinedVector<size_t, 8> shape;
};

}  // namespace

void RunOn(const Group& group, const GroupCall& call, absl::Span<const Tensor> tensors,
           tensorflow::CancellationManager* cancellation,
           std::function<void(absl::StatusOr<GroupResult>)> done) {
  const auto flight = std::make_shared<Flight>(tensors.size(), cancellation, std::move(done));
  if (cancellation != nullptr && cancellation->IsCancelling()) {
    return flight->Fail(absl::CancelledError("tfwire: the collective was cancelled"));
  }
  std::vector<Luggage> luggage(tensors.size());
  std::vector<tfwire_collective> collectives(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    auto& [name, dtype, shape] = luggage[i];
    name = i == 0 ? call.name : absl::StrCat(call.name, "[", i, "]");
    dtype = NumpyName(tensor.dtype());
    for (const auto dimension : tensor.shape()) shape.push_back(dimension.size);

    tfwire_collective& collective = collectives[i];
    collective.name = name.c_str();
    collective.operation = call.operation;
    collective.reduction = call.reduction;
    collective.arguments = call.arguments.data();
    collective.arguments_len = call.arguments.size();
    collective.dtype = dtype.c_str();
    collective.shape = shape.data();
    collective.shape_len = shape.size();
    collective.data = Lend(tensor.tensor_data());
    collective.is_blocking = call.is_blocking;
    collective.release = [](void* held) { delete static_cast<Tensor*>(held); };
    collective.release_context = new Tensor(tensor);
    collective.done = Passenger::Landed;
    collective.done_context = new Passenger{flight, i, tensor.dtype()};
  }
  uint64_t first_id = 0;
  const tfwire_status started =
      tfwire_group_start(group.get(), collectives.data(), collectives.size(), &first_id);
  if (started == TFWIRE_OK) {
    flight->CancelWithTheStep(group, first_id);
    const auto until = std::chrono::steady_clock::now() + call.linger;
    while (flight.use_count() > 1 && std::chrono::steady_clock::now() < until) {
      std::this_thread::yield();
    }
    return;
  }
  flight->Fail(CallStatus(started));
  for (const auto& collective : collectives)
    delete static_cast<Passenger*>(collective.done_context);
}

}  // namespace tfwire
