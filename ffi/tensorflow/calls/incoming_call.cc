#include "calls/incoming_call.h"

#include "offload.h"

namespace tfwire {

void IncomingCall::CancelWithCaller() {
  using Held = std::shared_ptr<IncomingCall>;
  tfwire_call_watch(
      call_,
      [](void* held) {
        Offload([self = *static_cast<Held*>(held)] {
          self->CancelUntilAnswered(std::chrono::milliseconds(10));
        });
      },
      [](void* held) { delete static_cast<Held*>(held); }, new Held(shared_from_this()));
}

// TensorFlow forgets a cancel that comes before it has begun to listen.
void IncomingCall::CancelUntilAnswered(std::chrono::milliseconds pause) {
  if (call_ == nullptr) return;
  options.StartCancel();
  if (pause > std::chrono::minutes(1)) return;
  const auto again = [weak = weak_from_this(), pause] {
    if (const auto self = weak.lock()) self->CancelUntilAnswered(2 * pause);
  };
  std::lock_guard lock(mutex_);
  next_cancel_ = StartTimer(pause, again).value_or(nullptr);
}

void IncomingCall::Respond(absl::StatusOr<Outgoing> response) {
  if (tfwire_call* call = call_.exchange(nullptr)) tfwire::Respond(call, std::move(response));
}

}  // namespace tfwire
