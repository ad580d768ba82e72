// Ctrl-C, for a read that Python is waiting on.
//
// Python's handler only notes the signal, for when its main thread is back from TensorFlow. So a
// read that has no data must give up, on whichever thread of the pipeline it runs.
#pragma once

#include <cstdint>

namespace tfwire::data {

// How many times SIGINT has come while it was watched.
uint64_t Interrupts();

// Watches it from now until Python next sets a handler, as a notebook does for each cell. Any
// handler but Python's is left alone.
void WatchInterrupts();

}  // namespace tfwire::data
