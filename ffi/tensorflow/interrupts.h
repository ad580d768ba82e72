// Ctrl-C, for an op that Python is waiting on.
//
// Python's handler only notes the signal, for when its main thread is back from TensorFlow. So an
// op that waits must give up, on whichever thread it runs.
#pragma once

#include <chrono>
#include <cstdint>

namespace tfwire {

// How many times SIGINT has come while it was watched.
uint64_t Interrupts();

// Watches it from now until Python next sets a handler, as a notebook does for each cell. Any
// handler but Python's is left alone.
void WatchInterrupts();

// A wait for other ranks, which began when this was made.
class InterruptibleWait {
 public:
  // A short wait is left to end by itself, so that its step is whole.
  bool IsInterrupted() const {
    return Interrupts() != interrupts_ && Clock::now() - start_ >= std::chrono::seconds(1);
  }

 private:
  using Clock = std::chrono::steady_clock;
  uint64_t interrupts_ = Interrupts();
  Clock::time_point start_ = Clock::now();
};

}  // namespace tfwire
