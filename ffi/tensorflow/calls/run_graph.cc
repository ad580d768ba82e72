#include "calls/run_graph.h"

#include <utility>
#include <vector>

#include "status.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire {
namespace {

using tensorflow::MutableRunGraphResponseWrapper;
using tensorflow::RunGraphRequest;
using tensorflow::RunGraphResponse;
using tensorflow::Tensor;

class RunGraphCall final : public Call {
 public:
  RunGraphCall(Plan plan, tensorflow::RunGraphRequestWrapper* request,
               MutableRunGraphResponseWrapper* response,
               std::shared_ptr<tensorflow::WorkerInterface> grpc)
      : Call(std::move(plan)), request_(request), response_(response), grpc_(std::move(grpc)) {}

 private:
  absl::StatusOr<Outgoing> EncodeRequest() override {
    RunGraphRequest header;
    header.set_session_handle(request_->session_handle());
    header.set_create_worker_session_called(request_->create_worker_session_called());
    header.set_graph_handle(request_->graph_handle());
    header.set_step_id(request_->step_id());
    *header.mutable_exec_opts() = request_->exec_opts();
    header.set_is_partial(request_->is_partial());
    header.set_is_last_partial_run(request_->is_last_partial_run());
    header.set_store_errors_in_response_body(request_->store_errors_in_response_body());
    header.set_request_id(request_->request_id());
    for (size_t i = 0; i < request_->num_recvs(); ++i) header.add_recv_key(request_->recv_key(i));
    Outgoing request;
    for (size_t i = 0; i < request_->num_sends(); ++i) {
      header.add_send()->set_name(request_->send_key(i));
      Tensor feed;
      TF_RETURN_IF_ERROR(request_->SendValue(i, &feed));
      TF_RETURN_IF_ERROR(request.Add(feed));
    }
    request.header = header.SerializeAsString();
    return request;
  }

  absl::Status DecodeResponse(Incoming response) override {
    if (!header_.ParseFromString(response.header)) return Malformed("RunGraphResponse");
    TF_ASSIGN_OR_RETURN(const auto fetches, std::move(response).OpenTensors());
    return Deliver(fetches);
  }

  // gRPC can only fill a protocol buffer.
  void OverGrpc(CallOptions* options, StatusCallback done) override {
    grpc_->RunGraphAsync(options, &request_->ToProto(), &header_,
                         [this, done](absl::Status status) {
                           std::vector<Tensor> fetches(header_.recv_size());
                           for (int i = 0; status.ok() && i < header_.recv_size(); ++i) {
                             if (!fetches[i].FromProto(header_.recv(i).tensor()))
                               status = Malformed("tensor");
                           }
                           done(status.ok() ? Deliver(fetches) : status);
                         });
  }

  absl::Status Deliver(const std::vector<Tensor>& fetches) {
    if (fetches.size() != static_cast<size_t>(header_.recv_size()))
      return Malformed("RunGraphResponse");
    for (int i = 0; i < header_.recv_size(); ++i)
      response_->AddRecv(header_.recv(i).name(), fetches[i]);
    if (header_.has_step_stats())
      response_->mutable_step_stats()->Swap(header_.mutable_step_stats());
    if (header_.has_cost_graph())
      response_->mutable_cost_graph()->Swap(header_.mutable_cost_graph());
    for (const auto& graph : header_.partition_graph()) response_->AddPartitionGraph(graph);
    response_->set_status(
        {static_cast<absl::StatusCode>(header_.status_code()), header_.status_error_message()});
    return absl::OkStatus();
  }

  tensorflow::RunGraphRequestWrapper* const request_;
  MutableRunGraphResponseWrapper* const response_;
  const std::shared_ptr<tensorflow::WorkerInterface> grpc_;
  RunGraphResponse header_;
};

// A step that a peer has asked for.
struct Step final : tensorflow::ProtoRunGraphRequest {
  Step() : ProtoRunGraphRequest(&header) {}

  // The step takes the last reference, so that its ops can reuse the memory.
  absl::Status SendValue(size_t i, Tensor* feed) const override {
    *feed = std::move(feeds[i]);
    return absl::OkStatus();
  }

  absl::StatusOr<Outgoing> Result() {
    RunGraphResponse result;
    Outgoing outgoing;
    for (size_t i = 0; i < response.num_recvs(); ++i) {
      result.add_recv()->set_name(response.recv_key(i));
      Tensor fetch;
      TF_RETURN_IF_ERROR(response.RecvValue(i, &fetch));
      TF_RETURN_IF_ERROR(outgoing.Add(fetch));
    }
    if (is_recorded()) {
      result.mutable_step_stats()->Swap(response.mutable_step_stats());
      result.mutable_cost_graph()->Swap(response.mutable_cost_graph());
    }
    for (size_t i = 0; i < response.num_partition_graphs(); ++i) {
      result.add_partition_graph()->Swap(response.mutable_partition_graph(i));
    }
    result.set_status_code(static_cast<tensorflow::error::Code>(response.status_code()));
    result.set_status_error_message(std::string(response.status().message()));
    outgoing.header = result.SerializeAsString();
    return outgoing;
  }

  bool is_recorded() const { return header.exec_opts().ByteSizeLong() > 0; }

  RunGraphRequest header;
  mutable std::vector<Tensor> feeds;
  tensorflow::InMemoryRunGraphResponse response;
};

void Run(const std::shared_ptr<IncomingCall>& call, const std::shared_ptr<Step>& step,
         tensorflow::WorkerInterface* worker) {
  auto feeds = std::move(call->request).OpenTensors();
  if (!feeds.ok()) return call->Respond(feeds.status());
  step->feeds = *std::move(feeds);
  worker->RunGraphAsync(&call->options, step.get(), &step->response,
                        [call, step](const absl::Status& status) {
                          status.ok() ? call->Respond(step->Result()) : call->Respond(status);
                        });
}

}  // namespace

std::shared_ptr<Call> NewRunGraphCall(Call::Plan plan, tensorflow::RunGraphRequestWrapper* request,
                                      MutableRunGraphResponseWrapper* response,
                                      std::shared_ptr<tensorflow::WorkerInterface> grpc) {
  return std::make_shared<RunGraphCall>(std::move(plan), request, response, std::move(grpc));
}

void ServeRunGraph(const std::shared_ptr<IncomingCall>& call, tensorflow::WorkerInterface* worker,
                   tensorflow::thread::ThreadPool* pool) {
  const auto step = std::make_shared<Step>();
  if (!step->header.ParseFromString(call->request.header) ||
      call->request.tensors.size() != step->num_sends()) {
    return call->Respond(Malformed("RunGraphRequest"));
  }
  // Starting a step only hands its first ops to the pool, so an ordinary one needs no thread.
  if (call->request.is_plain() && !step->is_recorded()) return Run(call, step, worker);
  pool->Schedule([=] { Run(call, step, worker); });
}

}  // namespace tfwire
