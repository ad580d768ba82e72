#include "calls/call.h"

#include "offload.h"
#include "status.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire {
namespace {

// How long a cancelled function may take to end. One that takes longer is in an op that does not
// listen for cancellation.
constexpr std::chrono::seconds kCancelGrace(5);

}  // namespace

void Call::Start() {
  const std::weak_ptr<Call> weak = weak_from_this();
  const auto cancel = [weak](absl::Status why) {
    return [weak, why] {
      if (const auto self = weak.lock()) self->Cancel(why);
    };
  };
  const std::optional<Route::Path> path = plan_.route->Known();
  if (!path) {
    KeepRequest();
    is_waiting_ = true;
  }
  if (CallOptions* options = plan_.options) {
    if (const int64_t milliseconds = options->GetTimeout(); milliseconds > 0) {
      const auto timer = StartTimer(std::chrono::milliseconds(milliseconds),
                                    cancel(absl::DeadlineExceededError("its deadline passed")));
      if (!timer.ok()) return FinishElsewhere(timer.status());
      std::lock_guard lock(mutex_);
      deadline_ = *timer;
    }
    options->SetCancelCallback(cancel(absl::CancelledError("it was cancelled")));
  }
  if (path) return Send(*path);
  plan_.route->Find([this, self = shared_from_this()](const absl::StatusOr<Route::Path>& path) {
    std::unique_lock lock(mutex_);
    if (!std::exchange(is_waiting_, false)) return;
    lock.unlock();
    Send(path);
  });
}

void Call::Cancel(const absl::Status& why) {
  std::unique_lock lock(mutex_);
  cancelled_.Update({why.code(), absl::StrCat("tfwire: cannot call ", plan_.method, " on ",
                                              plan_.route->task(), ": ", why.message())});
  if (std::exchange(is_waiting_, false)) return FinishElsewhere(cancelled_);
  if (calling_ && !hang_up_) StopCallee();
  lock.unlock();
  grpc_options_.StartCancel();
}

// TensorFlow's cancellation of an op uses that op's resource after the op has let go of it. So a
// cancelled function must have ended before its caller goes on to delete a queue, or the context.
void Call::StopCallee() {
  const auto hang_up = [peer = peer_, id = id_] { tfwire_peer_hang_up(peer.get(), id); };
  const bool runs_ops = plan_.eager_runner && plan_.lane == 0;
  if (runs_ops) hang_up_ = StartTimer(kCancelGrace, hang_up).value_or(nullptr);
  if (!hang_up_) return hang_up();
  tfwire_peer_interrupt(peer_.get(), id_);
}

void Call::Send(const absl::StatusOr<Route::Path>& path) {
  if (!path.ok()) return FinishElsewhere(path.status());
  if (path->peer && (path->takes_eager_calls || !plan_.eager_runner)) {
    if (absl::Status status = OverWire(path->peer); !status.ok()) FinishElsewhere(status);
    return;
  }
  const auto self = shared_from_this();
  OverGrpc(&grpc_options_, [self, start = std::chrono::steady_clock::now()](const auto& status) {
    const std::chrono::nanoseconds took = std::chrono::steady_clock::now() - start;
    if (status.ok()) tfwire_count_call("grpc", self->plan_.route->task().c_str(), took.count());
    self->Finish(status);
  });
  // A cancel before the call was issued had nothing to cancel.
  std::unique_lock lock(mutex_);
  const bool is_cancelled = !cancelled_.ok();
  lock.unlock();
  if (is_cancelled) grpc_options_.StartCancel();
}

absl::Status Call::OverWire(const std::shared_ptr<tfwire_peer>& peer) {
  TF_ASSIGN_OR_RETURN(Outgoing request, EncodeRequest());
  std::lock_guard lock(mutex_);
  TF_RETURN_IF_ERROR(cancelled_);
  TF_RETURN_IF_ERROR(CallStatus(tfwire_peer_call(
      peer.get(), plan_.method, plan_.lane, std::move(request).Lend(), OnResponse, this, &id_)));
  peer_ = peer;
  calling_ = shared_from_this();
  return absl::OkStatus();
}

void Call::OnResponse(void* context, const tfwire_received* received) {
  auto* call = static_cast<Call*>(context);
  std::unique_lock lock(call->mutex_);
  const auto self = std::move(call->calling_);
  lock.unlock();

  const Plan& plan = call->plan_;
  // As on gRPC, the errors of a stream do not say where they come from.
  const bool names_task = plan.lane == 0 || received->head.status == TFWIRE_UNAVAILABLE;
  const absl::Status status = PeerStatus(received->head, names_task ? plan.route->task() : "");
  Incoming response(*received);
  const bool is_quick = response.is_plain();
  auto finish = [self, status, response = std::move(response)]() mutable {
    self->Finish(status.ok() ? self->DecodeResponse(std::move(response)) : status);
  };
  if (plan.eager_runner) return plan.eager_runner(std::move(finish));
  is_quick ? finish() : Offload(std::move(finish));
}

void Call::FinishElsewhere(absl::Status status) {
  Offload([self = shared_from_this(), status = std::move(status)] { self->Finish(status); });
}

void Call::Finish(const absl::Status& status) {
  if (plan_.options != nullptr) plan_.options->ClearCancelCallback();
  std::unique_lock lock(mutex_);
  // Whatever else an interrupted function fails with comes from that.
  const bool is_consequence = hang_up_ ? !status.ok() : absl::IsCancelled(status);
  const absl::Status cause = is_consequence && !cancelled_.ok() ? cancelled_ : status;
  deadline_.reset();
  hang_up_.reset();
  lock.unlock();
  // As on gRPC, so that a step reports what it was cancelled for.
  const bool is_derived = absl::IsCancelled(cause) && plan_.lane == 0;
  std::exchange(plan_.done, nullptr)(is_derived ? tsl::StatusGroup::MakeDerived(cause) : cause);
}

}  // namespace tfwire
