#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collectives/group.h"
#include "pull.h"
#include "tensorflow/core/framework/collective.h"

namespace tfwire {

// Decides for each of TensorFlow's groups whether tfwire's algorithms run it, alike at every
// member.
//
// The first member decides alone. It asks each for its line of the roster, which that gives only if
// it can fetch from the first in turn. The others fetch the roster. A member that tfwire does not
// reach, either way round, thus leaves all of them with TensorFlow's algorithms.
class Rosters : public std::enable_shared_from_this<Rosters> {
 public:
  Rosters(const tfwire_endpoint* endpoint, tensorflow::WorkerCacheInterface* workers)
      : endpoint_(endpoint), workers_(workers) {}

  // Nothing if it has not been decided, and null if it is left to TensorFlow.
  std::optional<Group> Find(int32_t group_key) const;

  // Sees to it that it is decided. `group` is complete, and this task is at `rank` in it.
  void Decide(const tensorflow::CollGroupParams& group, size_t rank,
              tensorflow::CancellationManager* cancellation, tensorflow::StatusCallback done);

  void ServeRoster(tfwire_request* request, int32_t group_key);
  // `asker` is a task, or is empty if the answer is to depend on nothing.
  void ServeMember(tfwire_request* request, absl::string_view asker, uint64_t incarnation);

  // Fails every group and every decision, now and from now on.
  void Abort(const absl::Status& status);

 private:
  struct Entry {
    // An id and then the members, a line each. Empty if it is left to TensorFlow.
    std::optional<std::string> roster;
    Group group;
    std::vector<tfwire_request*> requests;
  };
  // It gets an empty text from a task that tfwire does not reach.
  using TextCallback = std::function<void(const absl::StatusOr<std::string>&)>;

  void Ask(const std::string& task, uint64_t incarnation, std::string key,
           tensorflow::CancellationManager* cancellation, TextCallback done);
  void Enrol(const tensorflow::CollGroupParams& group,
             tensorflow::CancellationManager* cancellation, TextCallback done);
  absl::Status Settle(int32_t group_key, const std::string& roster);
  std::string own_member() const;

  const tfwire_endpoint* const endpoint_;
  tensorflow::WorkerCacheInterface* const workers_;
  tensorflow::CancellationManager abortion_;

  mutable std::mutex mutex_;
  std::map<int32_t, Entry> entries_;
  absl::Status abort_status_;
};

}  // namespace tfwire
