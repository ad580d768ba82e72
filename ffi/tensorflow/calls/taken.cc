#include "calls/taken.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "offload.h"

namespace tfwire {

void Taken::FollowCaller() {
  using Held = std::shared_ptr<Taken>;
  tfwire_call_watch(
      call_,
      [](void* held) {
        Offload([self = *static_cast<Held*>(held)] { self->CancelUntilAnswered(); });
      },
      [](void* held) { delete static_cast<Held*>(held); }, new Held(shared_from_this()));
}

// TensorFlow forgets a cancel that comes before it has begun to listen.
void Taken::CancelUntilAnswered() {
  using std::chrono::milliseconds;
  options.StartCancel();
  for (milliseconds pause(10); call_ != nullptr && pause < std::chrono::minutes(1); pause *= 2) {
    std::this_thread::sleep_for(pause);
    if (call_ != nullptr) options.StartCancel();
  }
}

void Taken::Answer(absl::StatusOr<Outgoing> answer) {
  if (tfwire_call* call = call_.exchange(nullptr)) tfwire::Answer(call, std::move(answer));
}

}  // namespace tfwire
