// Waiting for other ranks until the step is cancelled, or Ctrl-C is pressed.
#pragma once

#include <functional>
#include <memory>

#include "interrupts.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tfwire.h"

namespace tfwire {

using GroupRequest = std::shared_ptr<tfwire_group_request>;

// Calls `done` once `request` has completed, and holds no thread meanwhile. `cancellation` may be
// null.
void WhenComplete(GroupRequest request, tensorflow::CancellationManager* cancellation,
                  std::function<void()> done);

// Whether any is waited for in that way.
bool AnyRequestIsPending();

// The `context` and `is_cancelled` of a `tfwire_exchange`.
class StepWait {
 public:
  explicit StepWait(tensorflow::CancellationManager* step) : step_(step) {}

  static bool IsCancelled(void* context);

 private:
  tensorflow::CancellationManager* const step_;
  const InterruptibleWait wait_;
};

}  // namespace tfwire
