#include "collectives/rosters.h"

#include <functional>
#include <utility>

#include "keys.h"
#include "pull.h"
#include "status.h"

namespace tfwire {
namespace {

class RosterPull final : public Pull {
 public:
  // It is aborted by a manager that `owner` keeps.
  RosterPull(Source source, std::string key, tfwire_answer* answer, std::shared_ptr<Rosters> owner)
      : Pull(std::move(source), std::move(key)), answer_(answer), owner_(std::move(owner)) {}

 private:
  void Arrived(const tfwire_result& result) override {
    IgnoreCancellation();
    tfwire_answer_give(answer_, TFWIRE_OK, {result.data, result.len}, {});
    tfwire_buffer_free(result.buffer);
  }
  void Failed(const absl::Status& status) override {
    IgnoreCancellation();
    tfwire_answer_give(answer_, status.raw_code(), Lend(status.message()), Lend(Payloads(status)));
  }
  void FallBack() override {
    IgnoreCancellation();
    tfwire_answer_free(answer_);
  }

  tfwire_answer* const answer_;
  const std::shared_ptr<Rosters> owner_;
};

// The context of a call to the rosters.
struct RosterCall {
  std::function<void(size_t rank, tfwire_bytes payload, tfwire_answer*)> ask;
  tensorflow::StatusCallback done;

  static void Ask(void* self, size_t rank, tfwire_bytes payload, tfwire_answer* answer) {
    static_cast<RosterCall*>(self)->ask(rank, payload, answer);
  }
  static void Done(void* self, const tfwire_result* result) {
    std::unique_ptr<RosterCall>(static_cast<RosterCall*>(self))->done(PeerStatus(*result, ""));
  }
};

}  // namespace

Rosters::Rosters(const tfwire_endpoint* endpoint, tensorflow::WorkerCacheInterface* workers)
    : endpoint_(endpoint), workers_(workers) {
  tfwire_rosters* rosters = nullptr;
  if (endpoint != nullptr) tfwire_rosters_new(endpoint, &rosters);
  rosters_.reset(rosters);
}

std::optional<Group> Rosters::Find(int32_t group_key) const {
  bool is_decided = true;
  tfwire_group* group = nullptr;
  if (rosters_) tfwire_rosters_find(rosters_.get(), group_key, &is_decided, &group);
  return is_decided ? std::optional(AdoptGroup(group)) : std::nullopt;
}

void Rosters::Decide(const tensorflow::CollGroupParams& group, size_t rank,
                     tensorflow::CancellationManager* cancellation,
                     tensorflow::StatusCallback done) {
  const auto task = [&](size_t at) {
    return Task{group.members[at].task, group.members[at].device.incarnation()};
  };
  const auto ask = [&](size_t other, tfwire_bytes payload, tfwire_answer* answer) {
    Ask(task(rank), task(other), payload, answer, cancellation);
  };
  // A task with several devices in the group would need a rank for each.
  const size_t size = group.num_tasks == group.group_size ? group.group_size : 1;
  auto* call = new RosterCall{ask, done};
  const tfwire_status code = tfwire_rosters_decide(rosters_.get(), group.group_key, rank, size,
                                                   RosterCall::Ask, RosterCall::Done, call);
  if (code == TFWIRE_OK) return;
  delete call;
  done(CallStatus(code));
}

void Rosters::Serve(tfwire_request* request, const Task& asker, absl::string_view payload) {
  const auto ask_back = [&](size_t, tfwire_bytes payload, tfwire_answer* answer) {
    Ask({"nobody", 0}, asker, payload, answer, nullptr);
  };
  RosterCall call{ask_back, nullptr};
  tfwire_rosters_serve(rosters_.get(), request, Lend(payload), RosterCall::Ask, &call);
}

void Rosters::Abort(const absl::Status& status) {
  if (!rosters_) return;
  tfwire_rosters_abort(rosters_.get(), status.raw_code(), Lend(status.message()),
                       Lend(Payloads(status)));
  abort_manager_.StartCancel();
}

void Rosters::Ask(const Task& from, const Task& to, tfwire_bytes payload, tfwire_answer* answer,
                  tensorflow::CancellationManager* cancellation) {
  const auto pull = std::make_shared<RosterPull>(
      Pull::Source{endpoint_, workers_, to.name, to.incarnation},
      RosterKey(from.incarnation, from.name, View(payload)), answer, shared_from_this());
  pull->AbortWith(cancellation);
  pull->AbortWith(&abort_manager_);
  pull->Start();
}

}  // namespace tfwire
