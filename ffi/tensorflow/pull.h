#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "owned.h"
#include "tensorflow/core/distributed_runtime/call_options.h"
#include "tensorflow/core/distributed_runtime/worker_cache.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tfwire.h"

namespace tfwire {

// One tensor on its way from another task, abortable at every stage: asking the task for its ticket
// if it is new, and then fetching, or falling back on gRPC. It keeps itself alive until it ends.
//
// Exactly one of the three hooks is called, and never inside `Abort`.
class Pull : public std::enable_shared_from_this<Pull> {
 public:
  struct Source {
    // Null if tfwire is switched off.
    const tfwire_endpoint* endpoint;
    tensorflow::WorkerCacheInterface* workers;
    std::string task;
    // Of the device that sends. It tells a task's lives apart, and tasks of different clusters.
    uint64_t incarnation;
  };

  // With `memory` the tensor lands there, and otherwise in a buffer from the pool.
  Pull(Source source, std::string key, std::optional<absl::Span<char>> memory = std::nullopt);
  virtual ~Pull() = default;

  void Start();
  void Abort(const absl::Status& status);
  // Aborts when `manager`, which may be null, is cancelled. Call `IgnoreCancellation` at the end.
  void AbortWith(tensorflow::CancellationManager* manager);
  // Why it was aborted, if it was.
  absl::Status abort_status() const;

 protected:
  virtual void Arrived(const tfwire_result& result) = 0;
  virtual void Failed(const absl::Status& status) = 0;
  // tfwire does not reach the task, and has asked it for nothing.
  virtual void FallBack() = 0;
  // Says where a large tensor lands, ahead of the three. Then `Arrived` may get no buffer.
  virtual void Described(tfwire_placement* placement, tfwire_bytes /*meta*/, size_t /*len*/) {
    tfwire_placement_free(placement);
  }
  // Whether to call that, which costs a turn of the endpoint's thread.
  virtual bool PlacesItself() const { return false; }

  void IgnoreCancellation();
  const std::string& task() const { return source_.task; }

  using Rpc = std::function<void(tensorflow::WorkerInterface*, tensorflow::CallOptions*,
                                 tensorflow::StatusCallback)>;
  // Makes a gRPC call to the task that `Abort` can cancel.
  void Call(const Rpc& rpc, tensorflow::StatusCallback done);

 private:
  void CancelCallIfAborted();
  // It takes `peer`, which may be null.
  void Resolved(const tfwire_result& result, tfwire_peer* peer);
  absl::Status Fetch(tfwire_peer* peer);
  static void Fetched(void* context, const tfwire_result* result);

  const Source source_;
  const std::string key_;
  const std::optional<absl::Span<char>> memory_;
  tensorflow::CallOptions call_options_;
  absl::InlinedVector<std::pair<tensorflow::CancellationManager*, tensorflow::CancellationToken>, 2>
      registrations_;

  mutable std::mutex mutex_;
  absl::Status abort_status_;
  // Set together, once the fetch has started.
  Owned<tfwire_peer, tfwire_peer_free> peer_;
  uint64_t fetch_id_ = 0;
  std::shared_ptr<Pull> fetching_;
};

}  // namespace tfwire
