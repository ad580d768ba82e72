#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "collectives/group.h"
#include "owned.h"
#include "tensorflow/core/distributed_runtime/worker_cache.h"
#include "tensorflow/core/framework/collective.h"

namespace tfwire {

// `tfwire_rosters` for TensorFlow's groups: it carries their questions from task to task.
class Rosters : public std::enable_shared_from_this<Rosters> {
 public:
  // Without an endpoint, every group is left to TensorFlow.
  Rosters(const tfwire_endpoint* endpoint, tensorflow::WorkerCacheInterface* workers);

  // Nothing if it has not been decided, and null if it is left to TensorFlow.
  std::optional<Group> Find(int32_t group_key) const;

  // Makes sure that it is decided. `group` is complete, and this task is at `rank` in it.
  void Decide(const tensorflow::CollGroupParams& group, size_t rank,
              tensorflow::CancellationManager* cancellation, tensorflow::StatusCallback done);

  // A task in one of its lives.
  struct Task {
    std::string name;
    uint64_t incarnation;
  };
  void Serve(tfwire_request* request, const Task& asker, absl::string_view payload);

  // Fails every group and every decision, now and from now on.
  void Abort(const absl::Status& status);

 private:
  void Ask(const Task& from, const Task& to, tfwire_bytes payload, tfwire_answer* answer,
           tensorflow::CancellationManager* cancellation);

  const tfwire_endpoint* const endpoint_;
  tensorflow::WorkerCacheInterface* const workers_;
  Owned<tfwire_rosters, tfwire_rosters_free> rosters_;
  tensorflow::CancellationManager abort_manager_;
};

}  // namespace tfwire
