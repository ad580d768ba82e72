#include "calls/route.h"

#include <utility>

#include "absl/hash/hash.h"
#include "keys.h"
#include "offload.h"
#include "status.h"

namespace tfwire {
namespace {

Route::Path PathOf(const tfwire_result& result, tfwire_peer* peer) {
  std::shared_ptr<tfwire_peer> owned(peer, tfwire_peer_free);
  if (result.status != TFWIRE_OK) return {};
  return {std::move(owned), View(result.meta) == kTakesEagerCalls};
}

class LossWatch : public std::enable_shared_from_this<LossWatch> {
 public:
  LossWatch(std::string task, tensorflow::StatusCallback lost)
      : task_(std::move(task)), lost_(std::move(lost)) {}

  void Start(const absl::StatusOr<Route::Path>& path) {
    if (!path.ok()) return Report(path.status());
    if (path->peer == nullptr) return;
    using Held = std::weak_ptr<LossWatch>;
    tfwire_subscription* subscription = nullptr;
    const tfwire_status code = tfwire_peer_on_close(
        path->peer.get(),
        [](void* held, const tfwire_result* result) {
          if (const auto self = static_cast<Held*>(held)->lock()) {
            self->Closed(result->status, View(result->message));
          }
        },
        [](void* held) { delete static_cast<Held*>(held); }, new Held(weak_from_this()),
        &subscription);
    if (code != TFWIRE_OK) return Closed(code, tfwire_last_error());
    subscription_.reset(subscription);
  }

 private:
  void Closed(tfwire_status code, absl::string_view cause) {
    const std::string message = absl::StrCat("tfwire: lost ", task_, ": ", cause);
    tfwire_result result{};
    result.status = code;
    result.message = Lend(message);
    Report(PeerStatus(result, task_));
  }

  void Report(const absl::Status& status) {
    if (absl::IsUnavailable(status)) Offload([lost = lost_, status] { lost(status); });
  }

  const std::string task_;
  const tensorflow::StatusCallback lost_;
  Owned<tfwire_subscription, tfwire_subscription_free> subscription_;
};

}  // namespace

// A call names no incarnation, so the address tells the tasks of different clusters apart.
Route::Route(const tfwire_endpoint* endpoint,
             std::shared_ptr<tensorflow::WorkerCacheInterface> grpc, std::string task,
             absl::string_view address)
    : grpc_(std::move(grpc)), task_(std::move(task)) {
  tfwire_route* route = nullptr;
  // If this fails, so does every `Find`.
  tfwire_route_new(endpoint, task_.c_str(), absl::HashOf(address), Lend(CallsKey()), &route);
  route_.reset(route);
}

std::optional<Route::Path> Route::Known() {
  std::optional<Path> path;
  const auto found = [](void* path, const tfwire_result* result, tfwire_peer* peer) {
    *static_cast<std::optional<Path>*>(path) = PathOf(*result, peer);
  };
  tfwire_route_get(route_.get(), found, &path);
  return path;
}

void Route::Find(Found found) {
  struct Search {
    std::shared_ptr<Route> route;
    Found found;
  };
  const auto ask = [](void* search, uint64_t timeout_ms, tfwire_answer* answer) {
    const std::shared_ptr<Route> route = static_cast<Search*>(search)->route;
    AskForTicket(route->grpc_.get(), route->task_, &route->options_, timeout_ms, answer);
  };
  const auto end = [](void* context, const tfwire_result* result, tfwire_peer* peer) {
    const std::unique_ptr<Search> search(static_cast<Search*>(context));
    const Path path = PathOf(*result, peer);
    if (result->status == TFWIRE_OK || result->status == TFWIRE_NO_ROUTE)
      return search->found(path);
    // Without a peer, the error names the task already.
    search->found(PeerStatus(*result, peer != nullptr ? search->route->task_ : ""));
  };
  auto* search = new Search{shared_from_this(), std::move(found)};
  const tfwire_status code = tfwire_route_find(route_.get(), ask, end, search);
  if (code != TFWIRE_OK) std::unique_ptr<Search>(search)->found(CallStatus(code));
}

std::shared_ptr<void> Route::Watch(tensorflow::StatusCallback lost) {
  const auto watch = std::make_shared<LossWatch>(task_, std::move(lost));
  if (const std::optional<Path> path = Known()) {
    watch->Start(*path);
  } else {
    Find([weak = std::weak_ptr(watch)](const absl::StatusOr<Path>& path) {
      if (const auto watch = weak.lock()) watch->Start(path);
    });
  }
  return watch;
}

}  // namespace tfwire
