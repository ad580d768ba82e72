#include "collectives/rosters.h"

#include <utility>

#include "absl/strings/str_split.h"
#include "keys.h"
#include "status.h"
#include "tensorflow/core/platform/random.h"

namespace tfwire {
namespace {

class TextPull final : public Pull {
 public:
  TextPull(Source source, std::string key,
           std::function<void(const absl::StatusOr<std::string>&)> done)
      : Pull(std::move(source), std::move(key)), done_(std::move(done)) {}

 private:
  void Arrived(const tfwire_result& result) override {
    const std::string text(View({result.data, result.len}));
    tfwire_buffer_free(result.buffer);
    Finish(text);
  }
  void Failed(const absl::Status& status) override { Finish(status); }
  void FallBack() override { Finish(std::string()); }

  void Finish(const absl::StatusOr<std::string>& text) {
    IgnoreCancellation();
    std::exchange(done_, nullptr)(text);
  }

  std::function<void(const absl::StatusOr<std::string>&)> done_;
};

void ReplyWithText(tfwire_request* request, const absl::StatusOr<std::string>& text) {
  if (!text.ok()) return Fail(request, text.status());
  auto* held = new std::string(*text);
  tfwire_request_reply(
      request, Lend(""), Lend(*held), [](void* it) { delete static_cast<std::string*>(it); }, held);
}

// The members' answers, which become a roster when the last reference goes.
struct Enrolment {
  std::vector<absl::StatusOr<std::string>> members;
  std::function<void(const absl::StatusOr<std::string>&)> done;

  ~Enrolment() { done(Roster()); }

  absl::StatusOr<std::string> Roster() const {
    std::string roster = absl::StrCat("tensorflow-", absl::Hex(tensorflow::random::New64()));
    bool is_whole = true;
    for (const auto& member : members) {
      if (!member.ok()) return member.status();
      is_whole &= !member->empty();
      absl::StrAppend(&roster, "\n", *member);
    }
    return is_whole ? roster : "";
  }
};

}  // namespace

std::optional<Group> Rosters::Find(int32_t group_key) const {
  std::lock_guard lock(mutex_);
  const auto entry = entries_.find(group_key);
  if (entry == entries_.end() || !entry->second.roster) return std::nullopt;
  return entry->second.group;
}

void Rosters::Decide(const tensorflow::CollGroupParams& group, size_t rank,
                     tensorflow::CancellationManager* cancellation,
                     tensorflow::StatusCallback done) {
  if (Find(group.group_key)) return done(absl::OkStatus());
  // Each of the first collectives asks for itself, so that none depends on the step of another.
  const auto settle = [self = shared_from_this(), key = group.group_key,
                       done = std::move(done)](const absl::StatusOr<std::string>& roster) {
    done(roster.ok() ? self->Settle(key, *roster) : roster.status());
  };
  // A task with several devices in the group would need a rank for each.
  if (endpoint_ == nullptr || group.num_tasks != group.group_size || group.group_size == 1) {
    return settle(std::string());
  }
  if (rank == 0) return Enrol(group, cancellation, settle);
  const tensorflow::CollGroupMember& first = group.members.front();
  Ask(first.task, first.device.incarnation(), RosterKey(group.group_key), cancellation, settle);
}

void Rosters::ServeRoster(tfwire_request* request, int32_t group_key) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[group_key];
  if (!entry.roster && abort_status_.ok()) return entry.requests.push_back(request);
  const auto roster = entry.roster ? absl::StatusOr<std::string>(*entry.roster) : abort_status_;
  lock.unlock();
  ReplyWithText(request, roster);
}

void Rosters::ServeMember(tfwire_request* request, absl::string_view asker, uint64_t incarnation) {
  if (asker.empty()) return ReplyWithText(request, own_member());
  Ask(std::string(asker), incarnation, MemberKey(0, ""), nullptr,
      [request, own = own_member()](const absl::StatusOr<std::string>& theirs) {
        ReplyWithText(request, theirs.ok() && !theirs->empty() ? own : theirs);
      });
}

void Rosters::Abort(const absl::Status& status) {
  std::vector<Entry> entries;
  {
    std::lock_guard lock(mutex_);
    if (!abort_status_.ok()) return;
    abort_status_ = status;
    for (auto& [key, entry] : entries_) {
      entries.push_back({{}, entry.group, std::exchange(entry.requests, {})});
    }
  }
  abortion_.StartCancel();
  for (const Entry& entry : entries) {
    if (entry.group)
      tfwire_group_abort(entry.group.get(), status.raw_code(), Lend(status.message()));
    for (tfwire_request* request : entry.requests) Fail(request, status);
  }
}

void Rosters::Ask(const std::string& task, uint64_t incarnation, std::string key,
                  tensorflow::CancellationManager* cancellation, TextCallback done) {
  const auto pull = std::make_shared<TextPull>(
      Pull::Source{endpoint_, workers_, task, incarnation}, std::move(key),
      [self = shared_from_this(), done = std::move(done)](const auto& text) { done(text); });
  pull->AbortWith(cancellation);
  pull->AbortWith(&abortion_);
  pull->Start();
}

void Rosters::Enrol(const tensorflow::CollGroupParams& group,
                    tensorflow::CancellationManager* cancellation, TextCallback done) {
  const auto enrolment = std::make_shared<Enrolment>();
  enrolment->members.resize(group.members.size(), own_member());
  enrolment->done = std::move(done);
  const tensorflow::CollGroupMember& first = group.members.front();
  for (size_t rank = 1; rank < group.members.size(); ++rank) {
    const tensorflow::CollGroupMember& member = group.members[rank];
    Ask(member.task, member.device.incarnation(), MemberKey(first.device.incarnation(), first.task),
        cancellation, [enrolment, rank](const auto& line) { enrolment->members[rank] = line; });
  }
}

absl::Status Rosters::Settle(int32_t group_key, const std::string& roster) {
  std::unique_lock lock(mutex_);
  Entry& entry = entries_[group_key];
  if (entry.roster || !abort_status_.ok()) return abort_status_;
  if (!roster.empty()) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(roster, absl::MaxSplits('\n', 1));
    tfwire_group* group = nullptr;
    // TensorFlow has timeouts of its own, which are off by default.
    TF_RETURN_IF_ERROR(
        CallStatus(tfwire_group_form(endpoint_, parts.first.c_str(), parts.second.c_str(),
                                     /*has_stall_timeout=*/false, &group)));
    entry.group = AdoptGroup(group);
  }
  entry.roster = roster;
  const std::vector<tfwire_request*> requests = std::exchange(entry.requests, {});
  lock.unlock();
  for (tfwire_request* request : requests) ReplyWithText(request, roster);
  return absl::OkStatus();
}

std::string Rosters::own_member() const {
  const char* member = "";
  tfwire_endpoint_member(endpoint_, &member);
  return member;
}

}  // namespace tfwire
