#include "calls/dispatch.h"

#include "calls/eager_service.h"
#include "calls/methods.h"
#include "calls/run_graph.h"

namespace tfwire {

void Dispatch(const std::shared_ptr<IncomingCall>& call, absl::string_view method, uint64_t lane,
              tensorflow::GrpcServer* server, tensorflow::WorkerInterface* worker) {
  tensorflow::thread::ThreadPool* const pool = server->worker_env()->compute_pool;
  if (method == kRunGraph) {
    call->CancelWithCaller();
    ServeRunGraph(call, worker, pool);
  } else if (method == kCleanupGraph) {
    call->RespondBy<tensorflow::CleanupGraphRequest, tensorflow::CleanupGraphResponse>(
        [&](auto... exchange) { worker->CleanupGraphAsync(exchange...); });
  } else if (method == kCompleteInstance) {
    call->CancelWithCaller();
    pool->Schedule([=] {
      call->RespondBy<tensorflow::CompleteInstanceRequest, tensorflow::CompleteInstanceResponse>(
          [&](auto... exchange) { worker->CompleteInstanceAsync(&call->options, exchange...); });
    });
  } else if (method == kEnqueue && TakesEagerCalls()) {
    ServeEnqueue(call, server, lane);
  } else if (method == kRunComponentFunction && TakesEagerCalls()) {
    ServeComponentFunction(call, server);
  } else {
    call->Respond(absl::UnimplementedError(absl::StrCat("tfwire: this task has no ", method)));
  }
}

}  // namespace tfwire
