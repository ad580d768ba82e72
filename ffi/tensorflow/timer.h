#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "tfwire.h"

namespace tfwire {

// Dropping the last reference cancels it.
using Timer = std::shared_ptr<tfwire_timer>;

// Offloads `work` after `delay`. TensorFlow's own timers each keep a thread asleep.
absl::StatusOr<Timer> StartTimer(std::chrono::duration<double> delay, std::function<void()> work);

}  // namespace tfwire
