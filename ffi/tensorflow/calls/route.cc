#include "calls/route.h"

#include <utility>

#include "absl/hash/hash.h"
#include "keys.h"
#include "offload.h"
#include "status.h"

namespace tfwire {

// Its answer shows that a connection stands, so no call has to be taken back.
class Route::Greeting final : public Pull {
 public:
  explicit Greeting(std::shared_ptr<Route> route)
      : Pull(route->source_, CallsKey()), route_(std::move(route)) {}

 private:
  void Arrived(const tfwire_result& result) override {
    tfwire_buffer_free(result.buffer);
    Finish(Way{peer(), View(result.meta) == kTakesEagerCalls});
  }
  void Failed(const absl::Status& status) override { Finish(status); }
  void FallBack() override { Finish(Way{}); }

  void Finish(absl::StatusOr<Way> way) {
    Offload([route = route_, way = std::move(way)] { route->Tell(way); });
  }

  const std::shared_ptr<Route> route_;
};

// A call names no incarnation, so the address tells the tasks of different clusters apart.
Route::Route(const tfwire_endpoint* endpoint,
             std::shared_ptr<tensorflow::WorkerCacheInterface> grpc, std::string task,
             absl::string_view address)
    : grpc_(std::move(grpc)),
      source_{endpoint, grpc_.get(), std::move(task), absl::HashOf(address)} {}

std::optional<Route::Way> Route::Known() {
  std::lock_guard lock(mutex_);
  if (way_ && way_->peer && tfwire_peer_check(way_->peer.get()) != TFWIRE_OK) way_.reset();
  return is_finding_ ? std::nullopt : way_;
}

void Route::Find(Found found) {
  {
    std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(found));
    if (std::exchange(is_finding_, true)) return;
  }
  std::make_shared<Greeting>(shared_from_this())->Start();
}

void Route::Tell(const absl::StatusOr<Way>& way) {
  std::unique_lock lock(mutex_);
  way_ = way.ok() ? std::optional(*way) : std::nullopt;
  while (!waiting_.empty()) {
    Found found = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    std::exchange(found, nullptr)(way);
    lock.lock();
  }
  is_finding_ = false;
}

}  // namespace tfwire
