// The only file that reaches into GrpcServer. A second eager service would have no contexts.

#include "calls/eager_service.h"

#include "tensorflow/core/distributed_runtime/rpc/eager/grpc_eager_service_impl.h"
#include "versions.h"

namespace tfwire {
namespace {

namespace eager = tensorflow::eager;
using eager::GrpcEagerServiceImpl;
using tensorflow::GrpcServer;

// An explicit instantiation may name private members. Unlike a compiler flag, this opens no others.
template <auto service, auto implementation, auto stream_thread>
struct PrivateAccess {
  static GrpcEagerServiceImpl& Service(GrpcServer* server) {
    return *static_cast<GrpcEagerServiceImpl*>(server->*service);
  }
  friend eager::EagerServiceImpl& EagerService(GrpcServer* server) {
    return Service(server).*implementation;
  }
  friend tensorflow::thread::ThreadPool& StreamThread(GrpcServer* server) {
    return Service(server).*stream_thread;
  }
};
template struct PrivateAccess<&GrpcServer::eager_service_, &GrpcEagerServiceImpl::local_impl_,
                              &GrpcEagerServiceImpl::enqueue_streaming_thread_>;
eager::EagerServiceImpl& EagerService(GrpcServer* server);
tensorflow::thread::ThreadPool& StreamThread(GrpcServer* server);

}  // namespace

bool TakesEagerCalls() { return IsTestedTensorFlow(); }

// On the threads that gRPC would use. Ops run on them, under their floating-point modes.
void ServeEnqueue(const std::shared_ptr<IncomingCall>& call, GrpcServer* server, uint64_t stream) {
  if (stream == 0) call->CancelWithCaller();
  (stream == 0 ? *server->worker_env()->compute_pool : StreamThread(server)).Schedule([=] {
    call->RespondBy<eager::EnqueueRequest, eager::EnqueueResponse>([&](auto* request,
                                                                       auto* response, auto done) {
      auto* options = stream == 0 ? &call->options : nullptr;
      const absl::Status status = EagerService(server).Enqueue(options, request, response, stream);
      // This waits for a cancellation that is under way, which the response must not overtake.
      call->options.ClearCancelCallback();
      done(status);
    });
  });
}

void ServeComponentFunction(const std::shared_ptr<IncomingCall>& call, GrpcServer* server) {
  call->CancelWithCaller();
  server->worker_env()->compute_pool->Schedule([=] {
    call->RespondBy<eager::RunComponentFunctionRequest, eager::RunComponentFunctionResponse>(
        [&](auto* request, auto* response, auto done) {
          EagerService(server).RunComponentFunction(&call->options, request, response, done);
        });
  });
}

}  // namespace tfwire
