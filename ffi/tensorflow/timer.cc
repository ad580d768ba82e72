#include "timer.h"

#include <algorithm>
#include <utility>

#include "offload.h"
#include "status.h"

namespace tfwire {

absl::StatusOr<Timer> StartTimer(std::chrono::duration<double> delay, std::function<void()> work) {
  using Work = std::function<void()>;
  // Users pass infinity for "never", which no integer holds.
  const double microseconds = std::min(delay.count() * 1e6, 1e18);
  tfwire_timer* timer = nullptr;
  const tfwire_status started = tfwire_timer_start(
      static_cast<uint64_t>(microseconds),
      [](void* work) { Offload(std::move(*static_cast<Work*>(work))); },
      [](void* work) { delete static_cast<Work*>(work); }, new Work(std::move(work)), &timer);
  if (started != TFWIRE_OK) return CallStatus(started);
  return Timer(timer, tfwire_timer_free);
}

}  // namespace tfwire
