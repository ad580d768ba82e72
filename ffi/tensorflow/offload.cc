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

}  // namespace tfwire
