#pragma once

#include <memory>

#include "calls/incoming_call.h"
#include "tensorflow/core/distributed_runtime/rpc/grpc_server_lib.h"

namespace tfwire {

// Passes a peer's call to the service that gRPC would have given it to.
void Dispatch(const std::shared_ptr<IncomingCall>& call, absl::string_view method, uint64_t lane,
              tensorflow::GrpcServer* server, tensorflow::WorkerInterface* worker);

}  // namespace tfwire
