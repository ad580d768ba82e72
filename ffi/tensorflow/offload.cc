#include "offload.h"

#include <utility>

#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/platform/unbounded_work_queue.h"

namespace tfwire {

void Offload(std::function<void()> work) {
  // Not the compute pool, all of whose threads may be in ops that wait for this work.
  static auto* const queue =
      new tensorflow::UnboundedWorkQueue(tensorflow::Env::Default(), "tfwire");
  queue->Schedule(std::move(work));
}

void SerialQueue::Push(std::function<void()> work) const {
  {
    std::lock_guard lock(state_->mutex);
    state_->waiting.push_back(std::move(work));
    if (std::exchange(state_->is_running, true)) return;
  }
  Offload([state = state_] {
    std::unique_lock lock(state->mutex);
    while (!state->waiting.empty()) {
      auto batch = std::exchange(state->waiting, {});
      lock.unlock();
      for (; !batch.empty(); batch.pop_front()) batch.front()();
      lock.lock();
    }
    state->is_running = false;
  });
}

}  // namespace tfwire
