#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "calls/route.h"
#include "message.h"
#include "timer.h"

namespace tfwire {

using tensorflow::CallOptions;
using tensorflow::StatusCallback;

// One of TensorFlow's calls to another task: over tfwire if that reaches it, and otherwise over
// gRPC. It can be cancelled at every stage, and keeps itself alive until it ends.
class Call : public std::enable_shared_from_this<Call> {
 public:
  using Runner = std::function<void(std::function<void()>)>;

  struct Plan {
    const char* method;
    std::shared_ptr<Route> route;
    // It may be null.
    CallOptions* options;
    StatusCallback done;
    // Set for the eager service, whose callbacks may wait: it takes them off the endpoint's thread.
    Runner eager_runner = nullptr;
    uint64_t lane = 0;
  };

  explicit Call(Plan plan) : plan_(std::move(plan)) {}
  virtual ~Call() = default;

  void Start();
  // The call ends soon, but never inside this.
  void Cancel(const absl::Status& why);

 protected:
  // The call has to wait, and the request may not outlive `Start`.
  virtual void KeepRequest() {}
  virtual absl::StatusOr<Outgoing> EncodeRequest() = 0;
  virtual absl::Status DecodeResponse(Incoming response) = 0;
  virtual void OverGrpc(CallOptions* options, StatusCallback done) = 0;

 private:
  // The mutex is held.
  void StopCallee();
  void Send(const absl::StatusOr<Route::Path>& path);
  absl::Status OverWire(const std::shared_ptr<tfwire_peer>& peer);
  static void OnResponse(void* context, const tfwire_received* response);
  void FinishElsewhere(absl::Status status);
  void Finish(const absl::Status& status);

  Plan plan_;
  CallOptions grpc_options_;

  std::mutex mutex_;
  bool is_waiting_ = false;
  absl::Status cancelled_;
  Timer deadline_;
  Timer hang_up_;
  // Set together, once the request has been sent.
  std::shared_ptr<tfwire_peer> peer_;
  uint64_t id_ = 0;
  std::shared_ptr<Call> calling_;
};

// A call whose request and response are protocol buffers.
template <typename Request, typename Response>
class ProtoCall final : public Call {
 public:
  using Rpc = std::function<void(CallOptions*, const Request*, Response*, StatusCallback)>;

  ProtoCall(Plan plan, const Request* request, Response* response, Rpc over_grpc)
      : Call(std::move(plan)),
        request_(request),
        response_(response),
        over_grpc_(std::move(over_grpc)) {}

 private:
  void KeepRequest() override { request_ = &kept_.emplace(*request_); }
  absl::StatusOr<Outgoing> EncodeRequest() override {
    return kept_ ? Outgoing::Of(&*kept_) : Outgoing::Of(*request_);
  }
  absl::Status DecodeResponse(Incoming response) override {
    return std::move(response).Into(response_);
  }
  void OverGrpc(CallOptions* options, StatusCallback done) override {
    over_grpc_(options, request_, response_, std::move(done));
  }

  const Request* request_;
  std::optional<Request> kept_;
  Response* const response_;
  const Rpc over_grpc_;
};

template <typename Request, typename Response>
std::shared_ptr<Call> NewCall(Call::Plan plan, const Request* request, Response* response,
                              typename ProtoCall<Request, Response>::Rpc over_grpc) {
  return std::make_shared<ProtoCall<Request, Response>>(std::move(plan), request, response,
                                                        std::move(over_grpc));
}

// Makes a set-up call over gRPC, which would wait for ever on a frozen task, and fails it if tfwire
// loses that task. `rpc` and the watch are kept until gRPC has ended.
template <typename Response, typename Rpc>
void Watched(std::shared_ptr<Route> route, Response* response, StatusCallback done, Rpc rpc) {
  struct Race {
    Response response;
    StatusCallback done;
    std::atomic<bool> is_over = false;
  };
  const auto race = std::make_shared<Race>();
  race->done = std::move(done);
  const auto watch = route->Watch([race](const absl::Status& status) {
    if (!race->is_over.exchange(true)) std::exchange(race->done, nullptr)(status);
  });
  rpc(&race->response, [race, watch, response, rpc](const absl::Status& status) {
    if (race->is_over.exchange(true)) return;
    response->Swap(&race->response);
    std::exchange(race->done, nullptr)(status);
  });
}

}  // namespace tfwire
