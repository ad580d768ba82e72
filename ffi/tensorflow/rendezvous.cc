#include "rendezvous.h"

#include <memory>
#include <utility>

#include "keys.h"
#include "offload.h"
#include "pull.h"
#include "staging.h"
#include "status.h"
#include "tensor_codec.h"
#include "tensorflow/core/distributed_runtime/request_id.h"
#include "tensorflow/core/distributed_runtime/tensor_coding.h"

namespace tfwire {
namespace {

using tensorflow::Tensor;

class RemoteRendezvous final : public tensorflow::BaseRemoteRendezvous {
 public:
  RemoteRendezvous(const tensorflow::WorkerEnv* env, int64_t step_id,
                   const tfwire_endpoint* endpoint)
      : BaseRemoteRendezvous(env, step_id), endpoint_(endpoint) {}

 protected:
  void RecvFromRemoteAsync(const ParsedKey& key, const Args& args, DoneCallback done) override;

 private:
  class Recv;

  const tfwire_endpoint* const endpoint_;
};

// The base class holds a reference to the rendezvous until `done` has been called.
class RemoteRendezvous::Recv final : public Pull, public tensorflow::BaseRecvTensorCall {
 public:
  Recv(RemoteRendezvous* rendezvous, std::shared_ptr<tensorflow::WorkerCacheInterface> workers,
       std::string task, const ParsedKey& key, tensorflow::Device* device, const Args& args,
       DoneCallback done)
      : Pull({rendezvous->endpoint_, workers.get(), std::move(task), key.src_incarnation},
             TensorKey(rendezvous->step_id_, key.FullKey())),
        rendezvous_(rendezvous),
        workers_(std::move(workers)),
        key_(key.FullKey()),
        args_(args),
        place_{device, args.device_context, args.alloc_attrs},
        done_(std::move(done)) {}

  void Start(std::function<void()>) override { Pull::Start(); }
  void StartAbort(const absl::Status& status) override { Abort(status); }
  absl::Status status() const override { return abort_status(); }

 private:
  bool PlacesItself() const override { return place_.kind().has_value(); }

  void Described(tfwire_placement* placement, tfwire_bytes meta, size_t len) override {
    if (const std::optional<Layout> layout = PlainLayout(meta, len)) {
      // This thread must not wait for memory. `FromHost` will.
      tensorflow::AllocationAttributes at_once;
      at_once.retry_on_failure = false;
      target_ = Tensor(place_.device->GetAllocator(place_.attributes), layout->dtype, layout->shape,
                       at_once);
      if (target_.IsInitialized()) return LandIn(place_, target_, placement);
    }
    tfwire_placement_free(placement);
  }

  void Arrived(const tfwire_result& result) override {
    if (result.buffer == nullptr) return Finish(std::move(target_));
    target_ = Tensor();
    ReceivedTensor received(result);
    if (received.is_dead()) return Finish(Tensor(), true);
    if (received.is_plain() && place_.is_host()) return Finish(std::move(received).Open());
    Offload([this, self = shared_from_this(), received]() mutable {
      absl::StatusOr<Tensor> tensor = std::move(received).Open();
      if (!tensor.ok()) return Failed(tensor.status());
      FromHost(place_, *tensor, [this, self](auto placed) { Finish(std::move(placed)); });
    });
  }

  void Failed(const absl::Status& status) override { Finish(status); }

  void FallBack() override {
    struct Exchange {
      tensorflow::RecvTensorRequest request;
      tensorflow::TensorResponse response;
    };
    auto exchange = std::make_shared<Exchange>();
    exchange->request.set_step_id(rendezvous_->step_id_);
    exchange->request.set_rendezvous_key(key_);
    exchange->request.set_request_id(tensorflow::GetUniqueRequestId());
    exchange->response.InitAlloc(place_.device, place_.attributes);
    Call(
        [&](auto* worker, auto* options, auto done) {
          worker->RecvTensorAsync(options, &exchange->request, &exchange->response,
                                  std::move(done));
        },
        [this, exchange](const absl::Status& status) {
          if (!status.ok()) return Failed(status);
          CountGrpcReceived(task(), exchange->response.tensor().TotalBytes());
          Finish(exchange->response.tensor(), exchange->response.metadata().is_dead());
        });
  }

  void Finish(const absl::StatusOr<Tensor>& tensor, bool is_dead = false) {
    rendezvous_->DeregisterCall(this, args_);
    // Moved out, because it may hold the last reference to what it refers to.
    const DoneCallback done = std::move(done_);
    done(tensor.status(), Args(), args_, tensor.ok() ? *tensor : Tensor(), is_dead);
  }

  RemoteRendezvous* const rendezvous_;
  const std::shared_ptr<tensorflow::WorkerCacheInterface> workers_;
  const std::string key_;
  const Args args_;
  const Place place_;
  DoneCallback done_;
  // On the device, for a large tensor to land in.
  Tensor target_;
};

void RemoteRendezvous::RecvFromRemoteAsync(const ParsedKey& key, const Args& args,
                                           DoneCallback done) {
  std::string task;
  tensorflow::Device* device = nullptr;
  absl::Status status = session()->device_mgr()->LookupDevice(key.dst_device, &device);
  if (!tensorflow::DeviceNameUtils::GetTaskName(key.src, &task)) {
    status.Update(absl::InternalError(absl::StrCat(key.src_device, " names no task")));
  }
  if (!status.ok()) return done(status, Args(), args, Tensor(), false);

  const auto recv = std::make_shared<Recv>(this, session()->GetSharedWorkerCache(), std::move(task),
                                           key, device, args, std::move(done));
  RegisterCall(recv.get(), args);
  recv->Start(nullptr);
}

}  // namespace

void RendezvousMgr::RecvLocalAsync(int64_t step_id, const tensorflow::Rendezvous::ParsedKey& key,
                                   tensorflow::Rendezvous::DoneCallback done) {
  BaseRendezvousMgr::RecvLocalAsync(
      step_id, key,
      [done = std::move(done)](const absl::Status& status, const auto& send_args,
                               const auto& recv_args, const Tensor& tensor, bool is_dead) {
        if (status.ok()) CountGrpcSent(tensor.TotalBytes());
        done(status, send_args, recv_args, tensor, is_dead);
      });
}

tsl::core::RefCountPtr<tensorflow::BaseRemoteRendezvous> RendezvousMgr::Create(
    int64_t step_id, const tensorflow::WorkerEnv* env) {
  return tsl::core::RefCountPtr<tensorflow::BaseRemoteRendezvous>(
      new RemoteRendezvous(env, step_id, endpoint_));
}

}  // namespace tfwire
