#pragma once

#include "tensorflow/core/distributed_runtime/base_rendezvous_mgr.h"
#include "tfwire.h"

namespace tfwire {

// Makes the rendezvous through which Recv ops get tensors from other tasks.
class RendezvousMgr final : public tensorflow::BaseRendezvousMgr {
 public:
  RendezvousMgr(const tensorflow::WorkerEnv* env, const tfwire_endpoint* endpoint)
      : BaseRendezvousMgr(env), endpoint_(endpoint) {}

  // Only gRPC's handler calls this, so it counts what gRPC sends.
  void RecvLocalAsync(int64_t step_id, const tensorflow::Rendezvous::ParsedKey& key,
                      tensorflow::Rendezvous::DoneCallback done) override;

 protected:
  tsl::core::RefCountPtr<tensorflow::BaseRemoteRendezvous> Create(
      int64_t step_id, const tensorflow::WorkerEnv* env) override;

 private:
  const tfwire_endpoint* const endpoint_;
};

}  // namespace tfwire
