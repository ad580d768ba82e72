#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <utility>

#include "message.h"
#include "tensorflow/core/distributed_runtime/call_options.h"
#include "timer.h"

namespace tfwire {

// A peer's call, as TensorFlow's services want one.
class IncomingCall : public std::enable_shared_from_this<IncomingCall> {
 public:
  IncomingCall(tfwire_call* call, const tfwire_received& request) : request(request), call_(call) {}

  // Has `options` cancelled if the caller hangs up or is lost.
  void CancelWithCaller();
  // Only the first response counts.
  void Respond(absl::StatusOr<Outgoing> response);

  // Responds by `serve(request, response, done)`.
  template <typename Request, typename Response, typename Serve>
  void RespondBy(Serve serve) {
    const auto exchange = std::make_shared<std::pair<Request, Response>>();
    if (absl::Status status = std::move(request).Into(&exchange->first); !status.ok()) {
      return Respond(status);
    }
    serve(&exchange->first, &exchange->second,
          [self = shared_from_this(), exchange](const absl::Status& status) {
            status.ok() ? self->Respond(Outgoing::Of(&exchange->second)) : self->Respond(status);
          });
  }

  Incoming request;
  tensorflow::CallOptions options;

 private:
  void CancelUntilAnswered(std::chrono::milliseconds pause);

  std::atomic<tfwire_call*> call_;
  std::mutex mutex_;
  Timer next_cancel_;
};

}  // namespace tfwire
