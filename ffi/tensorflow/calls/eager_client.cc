#include "calls/eager_client.h"

#include <map>
#include <mutex>
#include <utility>

#include "absl/synchronization/notification.h"
#include "calls/call.h"
#include "calls/methods.h"
#include "offload.h"
#include "tensorflow/core/platform/random.h"

namespace tfwire {
namespace {

namespace eager = tensorflow::eager;
using tensorflow::core::RefCountPtr;

class EagerClient final : public eager::EagerClient {
 public:
  EagerClient(RefCountPtr<eager::EagerClient> grpc, std::shared_ptr<Route> route)
      : grpc_(grpc.release(), [](auto* client) { client->Unref(); }), route_(std::move(route)) {}

  void EnqueueAsync(CallOptions* options, const eager::EnqueueRequest* request,
                    eager::EnqueueResponse* response, StatusCallback done) override {
    Enqueue({kEnqueue, route_, options, std::move(done), Offload}, request, response);
  }

  void RunComponentFunctionAsync(CallOptions* options,
                                 const eager::RunComponentFunctionRequest* request,
                                 eager::RunComponentFunctionResponse* response,
                                 StatusCallback done) override {
    NewCall({kRunComponentFunction, route_, options, std::move(done), Offload}, request, response,
            [grpc = grpc_](auto... call) { grpc->RunComponentFunctionAsync(call...); })
        ->Start();
  }

  // As on gRPC, a call outside a stream blocks, and one inside cannot be cancelled by its options.
  void StreamingEnqueueAsync(bool wants_stream, CallOptions* options,
                             const eager::EnqueueRequest* request, eager::EnqueueResponse* response,
                             StatusCallback done) override {
    if (wants_stream && allow_multiple_pending_requests()) {
      return Stream(request, response, std::move(done));
    }
    absl::Notification ended;
    absl::Status status;
    const auto end = [&](const absl::Status& outcome) {
      status = outcome;
      ended.Notify();
    };
    Enqueue({kEnqueue, route_, options, end, [](auto finish) { finish(); }}, request, response);
    ended.WaitForNotification();
    done(status);
  }

  void CloseContextAsync(const eager::CloseContextRequest* request,
                         eager::CloseContextResponse* response, StatusCallback done) override {
    Watched(route_, response, std::move(done),
            [grpc = grpc_, request](auto... rest) { grpc->CloseContextAsync(request, rest...); });
    std::unique_lock lock(streams_->mutex);
    const auto calls = std::exchange(streams_->open[request->context_id()], {});
    streams_->open.erase(request->context_id());
    lock.unlock();
    for (const auto& [number, call] : calls) {
      call->Cancel(absl::CancelledError("its context was closed"));
    }
  }

  void KeepAliveAsync(const eager::KeepAliveRequest* request, eager::KeepAliveResponse* response,
                      StatusCallback done) override {
    Watched(route_, response, std::move(done),
            [grpc = grpc_, request](auto... rest) { grpc->KeepAliveAsync(request, rest...); });
  }

  void CreateContextAsync(const eager::CreateContextRequest* request,
                          eager::CreateContextResponse* response, StatusCallback done) override {
    grpc_->CreateContextAsync(request, response, std::move(done));
  }
  void CreateContextAsync(const eager::CreateContextRequest* request,
                          eager::CreateContextResponse* response, StatusCallback done,
                          int64_t timeout_ms, int retries) override {
    grpc_->CreateContextAsync(request, response, std::move(done), timeout_ms, retries);
  }
  void UpdateContextAsync(const eager::UpdateContextRequest* request,
                          eager::UpdateContextResponse* response, StatusCallback done) override {
    grpc_->UpdateContextAsync(request, response, std::move(done));
  }
  void WaitQueueDoneAsync(const eager::WaitQueueDoneRequest* request,
                          eager::WaitQueueDoneResponse* response, StatusCallback done) override {
    grpc_->WaitQueueDoneAsync(request, response, std::move(done));
  }
  bool allow_multiple_pending_requests() const override {
    return grpc_->allow_multiple_pending_requests();
  }

 private:
  // Each context has a stream, which is a lane.
  struct Streams {
    const uint64_t salt = tensorflow::random::New64();
    SerialQueue completions;
    std::mutex mutex;
    uint64_t calls_made = 0;
    std::map<uint64_t, std::map<uint64_t, std::shared_ptr<Call>>> open;
  };

  void Enqueue(Call::Plan plan, const eager::EnqueueRequest* request,
               eager::EnqueueResponse* response) {
    NewCall(std::move(plan), request, response, [grpc = grpc_](auto... call) {
      grpc->EnqueueAsync(call...);
    })->Start();
  }

  void Stream(const eager::EnqueueRequest* request, eager::EnqueueResponse* response,
              StatusCallback done) {
    const uint64_t context = request->context_id();
    std::unique_lock lock(streams_->mutex);
    const uint64_t number = streams_->calls_made++;
    const auto end = [streams = streams_, context, number, done](const absl::Status& status) {
      std::unique_lock lock(streams->mutex);
      if (const auto it = streams->open.find(context); it != streams->open.end()) {
        it->second.erase(number);
      }
      lock.unlock();
      done(status);
    };
    const auto in_order = [queue = streams_->completions](auto finish) { queue.Push(finish); };
    const auto call = streams_->open[context][number] = NewCall(
        {kEnqueue, route_, nullptr, end, in_order, (context ^ streams_->salt) | 1}, request,
        response, [grpc = grpc_](auto... call) { grpc->StreamingEnqueueAsync(true, call...); });
    lock.unlock();
    call->Start();
  }

  const std::shared_ptr<eager::EagerClient> grpc_;
  const std::shared_ptr<Route> route_;
  const std::shared_ptr<Streams> streams_ = std::make_shared<Streams>();
};

// It keeps a reference to each client, because TensorFlow goes on using one that it has let go of.
class EagerClients final : public eager::EagerClientCache {
 public:
  EagerClients(std::unique_ptr<eager::EagerClientCache> grpc,
               std::function<std::shared_ptr<Route>(const std::string&)> route_to)
      : grpc_(std::move(grpc)), route_to_(std::move(route_to)) {}

  absl::Status GetClient(const std::string& task, RefCountPtr<eager::EagerClient>* out) override {
    std::lock_guard lock(mutex_);
    auto& client = clients_[task];
    if (client == nullptr) {
      RefCountPtr<eager::EagerClient> stock;
      TF_RETURN_IF_ERROR(grpc_->GetClient(task, &stock));
      client.reset(new EagerClient(std::move(stock), route_to_(task)));
    }
    *out = client.GetNewRef();
    return absl::OkStatus();
  }

 private:
  const std::unique_ptr<eager::EagerClientCache> grpc_;
  const std::function<std::shared_ptr<Route>(const std::string&)> route_to_;
  std::mutex mutex_;
  std::map<std::string, RefCountPtr<eager::EagerClient>> clients_;
};

}  // namespace

std::unique_ptr<eager::EagerClientCache> NewEagerClients(
    std::unique_ptr<eager::EagerClientCache> grpc,
    std::function<std::shared_ptr<Route>(const std::string& task)> route_to) {
  return std::make_unique<EagerClients>(std::move(grpc), std::move(route_to));
}

}  // namespace tfwire
