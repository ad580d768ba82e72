// The gRPC calls that the shim makes itself: above all, the one that gets a task's ticket.
#pragma once

#include <functional>
#include <string>

#include "tensorflow/core/distributed_runtime/call_options.h"
#include "tensorflow/core/distributed_runtime/worker_cache.h"
#include "tfwire.h"

namespace tfwire {

using WorkerRpc = std::function<void(tensorflow::WorkerInterface*, tensorflow::StatusCallback)>;

// Gives `rpc` the worker of `task`. `workers` must last until `done` is called.
void CallWorker(tensorflow::WorkerCacheInterface* workers, const std::string& task,
                const WorkerRpc& rpc, tensorflow::StatusCallback done);

// Does the work of a `tfwire_ask_ticket`. `workers` and `options` must last until the answer.
void AskForTicket(tensorflow::WorkerCacheInterface* workers, const std::string& task,
                  tensorflow::CallOptions* options, uint64_t timeout_ms, tfwire_answer* answer);

}  // namespace tfwire
