#pragma once

#include <memory>

#include "calls/incoming_call.h"
#include "tensorflow/core/distributed_runtime/rpc/grpc_server_lib.h"

namespace tfwire {

// Whether this TensorFlow's eager service can be reached. If not, its calls stay on gRPC.
bool TakesEagerCalls();

// A `stream` of 0 is none.
void ServeEnqueue(const std::shared_ptr<IncomingCall>& call, tensorflow::GrpcServer* server,
                  uint64_t stream);
void ServeComponentFunction(const std::shared_ptr<IncomingCall>& call,
                            tensorflow::GrpcServer* server);

}  // namespace tfwire
