// RunGraph, whose feeds and fetches are never put in a protocol buffer.
#pragma once

#include <memory>

#include "calls/call.h"
#include "calls/incoming_call.h"
#include "tensorflow/core/distributed_runtime/worker_env.h"
#include "tensorflow/core/distributed_runtime/worker_interface.h"

namespace tfwire {

// The request and the response last until it ends.
std::shared_ptr<Call> NewRunGraphCall(Call::Plan plan, tensorflow::RunGraphRequestWrapper* request,
                                      tensorflow::MutableRunGraphResponseWrapper* response,
                                      std::shared_ptr<tensorflow::WorkerInterface> grpc);

void ServeRunGraph(const std::shared_ptr<IncomingCall>& call, tensorflow::WorkerInterface* worker,
                   tensorflow::thread::ThreadPool* pool);

}  // namespace tfwire
