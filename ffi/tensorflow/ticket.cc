#include "ticket.h"

#include <memory>
#include <utility>

#include "keys.h"
#include "status.h"
#include "tensorflow/core/distributed_runtime/request_id.h"
#include "tensorflow/core/protobuf/worker.pb.h"

namespace tfwire {

void CallWorker(tensorflow::WorkerCacheInterface* workers, const std::string& task,
                const WorkerRpc& rpc, tensorflow::StatusCallback done) {
  tensorflow::WorkerInterface* worker = workers->GetOrCreateWorker(task);
  if (worker == nullptr)
    return done(absl::InternalError(absl::StrCat("No worker known as ", task)));
  rpc(worker, [workers, task, worker, done = std::move(done)](const absl::Status& status) {
    workers->ReleaseWorker(task, worker);
    done(status);
  });
}

void AskForTicket(tensorflow::WorkerCacheInterface* workers, const std::string& task,
                  tensorflow::CallOptions* options, uint64_t timeout_ms, tfwire_answer* answer) {
  struct Exchange {
    tensorflow::RecvBufRequest request;
    tensorflow::RecvBufResponse response;
  };
  const auto exchange = std::make_shared<Exchange>();
  exchange->request.set_buf_rendezvous_key(kTicketKey);
  exchange->request.set_request_id(tensorflow::GetUniqueRequestId());
  options->SetTimeout(timeout_ms);
  CallWorker(
      workers, task,
      [&](auto* worker, auto done) {
        worker->RecvBufAsync(options, &exchange->request, &exchange->response, std::move(done));
      },
      [exchange, options, answer](const absl::Status& status) {
        options->SetTimeout(0);
        // A stock worker complains that the call names no device.
        if (absl::IsInvalidArgument(status)) return tfwire_answer_free(answer);
        const std::string ticket(exchange->response.transport_options().value());
        tfwire_answer_give(answer, status.raw_code(),
                           status.ok() ? Lend(ticket) : Lend(status.message()),
                           Lend(Payloads(status)));
      });
}

}  // namespace tfwire
