#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "pull.h"

namespace tfwire {

// How calls reach one task. That is found out at the first, and again after the task is lost.
class Route : public std::enable_shared_from_this<Route> {
 public:
  struct Way {
    // Null if the task is for gRPC to reach.
    std::shared_ptr<tfwire_peer> peer;
    bool takes_eager_calls = false;
  };
  using Found = std::function<void(const absl::StatusOr<Way>&)>;

  Route(const tfwire_endpoint* endpoint, std::shared_ptr<tensorflow::WorkerCacheInterface> grpc,
        std::string task, absl::string_view address);

  const std::string& task() const { return source_.task; }
  // The way, unless it has to be found, or earlier calls still wait for it.
  std::optional<Way> Known();
  // Those who wait are told in order, on another thread.
  void Find(Found found);

 private:
  class Greeting;

  void Tell(const absl::StatusOr<Way>& way);

  const std::shared_ptr<tensorflow::WorkerCacheInterface> grpc_;
  const Pull::Source source_;

  std::mutex mutex_;
  std::optional<Way> way_;
  bool is_finding_ = false;
  std::deque<Found> waiting_;
};

}  // namespace tfwire
