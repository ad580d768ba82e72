#include "collectives/pending.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "timer.h"

namespace tfwire {
namespace {

class PendingList {
 public:
  static PendingList& Get() {
    static PendingList* const list = new PendingList;
    return *list;
  }

  uint64_t Add(GroupRequest request) {
    std::lock_guard lock(mutex_);
    entries_.emplace(++last_id_, Entry{std::move(request), InterruptibleWait()});
    size_ = entries_.size();
    if (timer_ == nullptr) ScheduleCheck();
    return last_id_;
  }

  void Remove(uint64_t id) {
    std::lock_guard lock(mutex_);
    entries_.erase(id);
    size_ = entries_.size();
  }

  bool IsEmpty() const { return size_ == 0; }

 private:
  struct Entry {
    GroupRequest request;
    InterruptibleWait wait;
  };

  // If there can be no timer, Ctrl-C only takes longer.
  void ScheduleCheck() {
    timer_ = StartTimer(std::chrono::milliseconds(250), [this] { Check(); }).value_or(nullptr);
  }

  void Check() {
    std::vector<GroupRequest> interrupted;
    {
      std::lock_guard lock(mutex_);
      for (const auto& [id, entry] : entries_) {
        if (entry.wait.IsInterrupted()) interrupted.push_back(entry.request);
      }
      timer_ = nullptr;
      if (!entries_.empty()) ScheduleCheck();
    }
    for (const GroupRequest& request : interrupted) tfwire_group_request_cancel(request.get());
  }

  std::mutex mutex_;
  absl::flat_hash_map<uint64_t, Entry> entries_;
  std::atomic<size_t> size_ = 0;
  uint64_t last_id_ = 0;
  Timer timer_;
};

struct Notification {
  uint64_t id;
  tensorflow::CancellationManager* cancellation;
  std::optional<tensorflow::CancellationToken> token;
  std::function<void()> done;

  static void Deliver(void* context) {
    const std::unique_ptr<Notification> self(static_cast<Notification*>(context));
    // Without waiting, since this may be running inside the cancellation.
    if (self->token) self->cancellation->TryDeregisterCallback(*self->token);
    PendingList::Get().Remove(self->id);
    self->done();
  }
};

}  // namespace

void WhenComplete(GroupRequest request, tensorflow::CancellationManager* cancellation,
                  std::function<void()> done) {
  auto* const notification =
      new Notification{PendingList::Get().Add(request), cancellation, {}, std::move(done)};
  if (cancellation != nullptr) {
    const auto cancel = [request] { tfwire_group_request_cancel(request.get()); };
    notification->token = cancellation->get_cancellation_token();
    if (!cancellation->RegisterCallback(*notification->token, cancel)) cancel();
  }
  tfwire_group_request_notify(request.get(), Notification::Deliver, notification);
}

bool AnyRequestIsPending() { return !PendingList::Get().IsEmpty(); }

bool StepWait::IsCancelled(void* context) {
  const auto* self = static_cast<const StepWait*>(context);
  return self->wait_.IsInterrupted() ||
         (self->step_ != nullptr && (self->step_->IsCancelling() || self->step_->IsCancelled()));
}

}  // namespace tfwire
