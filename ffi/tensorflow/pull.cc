#include "pull.h"

#include <utility>

#include "status.h"
#include "ticket.h"

namespace tfwire {

Pull::Pull(Source source, std::string key, std::optional<absl::Span<char>> memory)
    : source_(std::move(source)), key_(std::move(key)), memory_(memory) {}

void Pull::Start() {
  if (absl::Status status = abort_status(); !status.ok()) return Failed(status);
  if (source_.endpoint == nullptr) return FallBack();
  using Held = std::shared_ptr<Pull>;
  // Each pull asks for itself, so that none depends on the step or the session of another.
  const auto ask = [](void* held, uint64_t timeout_ms, tfwire_answer* answer) {
    const Held self = *static_cast<Held*>(held);
    AskForTicket(self->source_.workers, self->task(), &self->call_options_, timeout_ms, answer);
    self->CancelCallIfAborted();
  };
  const auto found = [](void* held, const tfwire_result* result, tfwire_peer* peer) {
    const std::unique_ptr<Held> self(static_cast<Held*>(held));
    (*self)->Resolved(*result, peer);
  };
  auto* held = new Held(shared_from_this());
  const tfwire_status code = tfwire_endpoint_resolve(source_.endpoint, task().c_str(),
                                                     source_.incarnation, ask, found, held);
  if (code == TFWIRE_OK) return;
  const std::unique_ptr<Held> self(held);
  Failed(CallStatus(code));
}

void Pull::Abort(const absl::Status& status) {
  {
    std::lock_guard lock(mutex_);
    abort_status_.Update(status);
    if (fetching_) tfwire_peer_cancel(peer_.get(), fetch_id_);
  }
  call_options_.StartCancel();
}

void Pull::AbortWith(tensorflow::CancellationManager* manager) {
  if (manager == nullptr) return;
  const auto abort = [self = shared_from_this()] {
    self->Abort(absl::CancelledError("tfwire: the collective was cancelled"));
  };
  const tensorflow::CancellationToken token = manager->get_cancellation_token();
  if (!manager->RegisterCallback(token, abort)) return abort();
  registrations_.emplace_back(manager, token);
}

void Pull::IgnoreCancellation() {
  // Without waiting: a cancellation that is under way holds its own reference.
  for (const auto& [manager, token] : registrations_) manager->TryDeregisterCallback(token);
}

absl::Status Pull::abort_status() const {
  std::lock_guard lock(mutex_);
  return abort_status_;
}

void Pull::Call(const Rpc& rpc, tensorflow::StatusCallback done) {
  const auto self = shared_from_this();
  CallWorker(
      source_.workers, task(),
      [&](auto* worker, auto ended) { rpc(worker, &call_options_, std::move(ended)); },
      [self, done = std::move(done)](const absl::Status& status) {
        absl::Status first_cause = self->abort_status();
        first_cause.Update(status);
        done(first_cause);
      });
  CancelCallIfAborted();
}

// An abort before the call was issued had nothing to cancel.
void Pull::CancelCallIfAborted() {
  if (!abort_status().ok()) call_options_.StartCancel();
}

void Pull::Resolved(const tfwire_result& result, tfwire_peer* peer) {
  absl::Status status = peer != nullptr ? Fetch(peer) : abort_status();
  if (status.ok() && result.status == TFWIRE_NO_ROUTE) return FallBack();
  status.Update(PeerStatus(result, ""));
  if (!status.ok()) Failed(status);
}

absl::Status Pull::Fetch(tfwire_peer* peer) {
  std::lock_guard lock(mutex_);
  peer_.reset(peer);
  if (!abort_status_.ok()) return abort_status_;
  const auto place = [](void* pull, tfwire_placement* placement, tfwire_bytes meta, size_t len) {
    static_cast<Pull*>(pull)->Described(placement, meta, len);
  };
  const tfwire_status started =
      memory_ ? tfwire_peer_fetch_into(peer, Lend(key_), memory_->data(), memory_->size(), 0,
                                       Fetched, this, &fetch_id_)
      : PlacesItself()
          ? tfwire_peer_fetch_placed(peer, Lend(key_), place, 0, Fetched, this, &fetch_id_)
          : tfwire_peer_fetch(peer, Lend(key_), 0, Fetched, this, &fetch_id_);
  if (started == TFWIRE_OK) fetching_ = shared_from_this();
  return CallStatus(started);
}

void Pull::Fetched(void* context, const tfwire_result* result) {
  auto* pull = static_cast<Pull*>(context);
  std::unique_lock lock(pull->mutex_);
  const auto self = std::move(pull->fetching_);
  const absl::Status aborted = pull->abort_status_;
  lock.unlock();

  if (!aborted.ok()) {
    tfwire_buffer_free(result->buffer);
    pull->Failed(aborted);
  } else if (result->status == TFWIRE_OK) {
    pull->Arrived(*result);
  } else if (result->status == TFWIRE_NO_ROUTE) {
    pull->FallBack();
  } else {
    pull->Failed(PeerStatus(*result, pull->source_.task));
  }
}

}  // namespace tfwire
