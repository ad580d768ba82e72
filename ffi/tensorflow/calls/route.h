#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "owned.h"
#include "ticket.h"

namespace tfwire {

// `tfwire_route` for one of TensorFlow's tasks.
class Route : public std::enable_shared_from_this<Route> {
 public:
  struct Path {
    // Null if the task is for gRPC to reach.
    std::shared_ptr<tfwire_peer> peer;
    bool takes_eager_calls = false;
  };
  using Found = std::function<void(const absl::StatusOr<Path>&)>;

  Route(const tfwire_endpoint* endpoint, std::shared_ptr<tensorflow::WorkerCacheInterface> grpc,
        std::string task, absl::string_view address);

  const std::string& task() const { return task_; }
  // The path, unless it has to be found, or earlier calls still wait for it.
  std::optional<Path> Known();
  // Those who wait are called in order, on another thread.
  void Find(Found found);
  // Calls `lost`, on another thread, if tfwire loses the task while the result is kept.
  std::shared_ptr<void> Watch(tensorflow::StatusCallback lost);

 private:
  const std::shared_ptr<tensorflow::WorkerCacheInterface> grpc_;
  const std::string task_;
  // For the call that gets the ticket. There is one at a time.
  tensorflow::CallOptions options_;
  Owned<tfwire_route, tfwire_route_free> route_;
};

}  // namespace tfwire
