#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace tfwire {

// Runs `work` on another thread, because the endpoint's own must not be held up.
void Offload(std::function<void()> work);

// Offloads one function at a time, in order. Copies are the same queue.
class SerialQueue {
 public:
  void Push(std::function<void()> work) const;

 private:
  struct State {
    std::mutex mutex;
    std::deque<std::function<void()>> waiting;
    bool is_running = false;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tfwire
