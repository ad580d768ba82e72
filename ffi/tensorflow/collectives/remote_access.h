// How TensorFlow's own collective algorithms get their peers' chunks.
#pragma once

#include <string>
#include <utility>

#include "tensorflow/core/distributed_runtime/collective_rma_distributed.h"
#include "tfwire.h"

namespace tfwire {

class RemoteAccess final : public tensorflow::CollectiveRemoteAccessDistributed {
 public:
  template <typename... Base>
  explicit RemoteAccess(const tfwire_endpoint* endpoint, Base&&... base)
      : CollectiveRemoteAccessDistributed(std::forward<Base>(base)...), endpoint_(endpoint) {}

  void RecvFromPeer(const std::string& peer_device, const std::string& peer_task,
                    bool peer_is_local, const std::string& key, tensorflow::Device* device,
                    tensorflow::DeviceContext* context,
                    const tensorflow::AllocatorAttributes& attributes, tensorflow::Tensor* target,
                    const tensorflow::DeviceLocality& locality, int stream,
                    tensorflow::CancellationManager* cancellation,
                    const tensorflow::StatusCallback& done) override;

 private:
  const tfwire_endpoint* const endpoint_;
};

}  // namespace tfwire
