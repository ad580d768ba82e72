#include "collectives/remote_access.h"

#include <utility>

#include "keys.h"
#include "offload.h"
#include "pull.h"
#include "staging.h"
#include "status.h"
#include "tensor_codec.h"

namespace tfwire {
namespace {

using tensorflow::CancellationManager;
using tensorflow::StatusCallback;
using tensorflow::Tensor;

// One chunk of a collective, on its way into the tensor that the algorithm has for it.
class BufferPull final : public Pull {
 public:
  BufferPull(Source source, std::string key, const Place& place, Tensor* target,
             std::function<void(StatusCallback)> over_grpc, StatusCallback done)
      : Pull(std::move(source), std::move(key), MemoryOf(place, target)),
        place_(place),
        target_(target),
        over_grpc_(std::move(over_grpc)),
        done_(std::move(done)) {}

 private:
  static std::optional<absl::Span<char>> MemoryOf(const Place& place, Tensor* target) {
    if (!place.is_host()) return std::nullopt;
    return absl::MakeSpan(static_cast<char*>(target->data()), target->TotalBytes());
  }

  bool PlacesItself() const override { return place_.kind().has_value(); }

  void Described(tfwire_placement* placement, tfwire_bytes, size_t) override {
    LandIn(place_, *target_, placement);
  }

  void Arrived(const tfwire_result& result) override {
    if (result.buffer == nullptr) return Finish(absl::OkStatus());
    Offload([this, self = shared_from_this(), received = ReceivedTensor(result)]() mutable {
      const absl::StatusOr<Tensor> sent = std::move(received).Open();
      Tensor staged;
      absl::Status status = sent.status();
      if (status.ok()) status = staged.BitcastFrom(*sent, target_->dtype(), target_->shape());
      if (!status.ok()) return Finish(status);
      CopyFromHost(place_, staged, *target_,
                   [this, self](auto copied) { Finish(copied.status()); });
    });
  }

  void Failed(const absl::Status& status) override { Finish(status); }

  void FallBack() override {
    over_grpc_([this, self = shared_from_this()](const absl::Status& status) {
      if (status.ok()) CountGrpcReceived(task(), target_->TotalBytes());
      Finish(status);
    });
  }

  void Finish(const absl::Status& status) {
    IgnoreCancellation();
    const StatusCallback done = std::move(done_);
    done(status);
  }

  const Place place_;
  Tensor* const target_;
  const std::function<void(StatusCallback)> over_grpc_;
  StatusCallback done_;
};

}  // namespace

void RemoteAccess::RecvFromPeer(const std::string& peer_device, const std::string& peer_task,
                                bool peer_is_local, const std::string& key,
                                tensorflow::Device* device, tensorflow::DeviceContext* context,
                                const tensorflow::AllocatorAttributes& attributes, Tensor* target,
                                const tensorflow::DeviceLocality& locality, int stream,
                                CancellationManager* cancellation, const StatusCallback& done) {
  auto stock = [=](StatusCallback received) {
    CollectiveRemoteAccessDistributed::RecvFromPeer(peer_device, peer_task, peer_is_local, key,
                                                    device, context, attributes, target, locality,
                                                    stream, cancellation, received);
  };
  // The stock code has the error for a type that collectives do not carry.
  if (peer_is_local || !IsPlain(target->dtype())) return stock(done);

  tensorflow::DeviceAttributes peer;
  if (absl::Status status = dev_resolver_->GetDeviceAttributes(peer_device, &peer); !status.ok()) {
    return done(status);
  }
  const auto pull = std::make_shared<BufferPull>(
      Pull::Source{endpoint_, worker_cache_, peer_task, peer.incarnation()},
      BufferKey(step_id_, peer.incarnation(), peer_device, key), Place{device, context, attributes},
      target, std::move(stock), done);
  pull->AbortWith(cancellation);
  pull->AbortWith(&abortion_cancel_mgr_);
  pull->Start();
}

}  // namespace tfwire
