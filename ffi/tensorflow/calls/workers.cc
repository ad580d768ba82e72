#include "calls/workers.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "calls/call.h"
#include "calls/eager_client.h"
#include "calls/methods.h"
#include "calls/run_graph.h"
#include "offload.h"
#include "tensorflow/core/distributed_runtime/worker_cache_wrapper.h"
#include "tensorflow/core/util/device_name_utils.h"

namespace tfwire {
namespace {

using tensorflow::WorkerCacheInterface;
using tensorflow::WorkerInterface;

class RemoteWorker final : public WorkerInterface {
 public:
  RemoteWorker(std::shared_ptr<WorkerInterface> grpc, std::shared_ptr<Route> route)
      : grpc_(std::move(grpc)), route_(std::move(route)) {}

  tensorflow::MutableRunGraphRequestWrapper* CreateRunGraphRequest() override {
    return new tensorflow::InMemoryRunGraphRequest;
  }
  tensorflow::MutableRunGraphResponseWrapper* CreateRunGraphResponse() override {
    return new tensorflow::InMemoryRunGraphResponse;
  }

  using WorkerInterface::RunGraphAsync;
  void RunGraphAsync(CallOptions* options, tensorflow::RunGraphRequestWrapper* request,
                     tensorflow::MutableRunGraphResponseWrapper* response,
                     StatusCallback done) override {
    NewRunGraphCall({kRunGraph, route_, options, std::move(done)}, request, response, grpc_)
        ->Start();
  }

  void CleanupGraphAsync(const tensorflow::CleanupGraphRequest* request,
                         tensorflow::CleanupGraphResponse* response, StatusCallback done) override {
    NewCall({kCleanupGraph, route_, nullptr, std::move(done)}, request, response,
            [grpc = grpc_](auto*, auto... call) { grpc->CleanupGraphAsync(call...); })
        ->Start();
  }

  void CompleteInstanceAsync(CallOptions* options,
                             const tensorflow::CompleteInstanceRequest* request,
                             tensorflow::CompleteInstanceResponse* response,
                             StatusCallback done) override {
    // What waits for this goes on to set the collective up, which may block.
    const auto elsewhere = [done](const absl::Status& status) { Offload([=] { done(status); }); };
    NewCall({kCompleteInstance, route_, options, elsewhere}, request, response,
            [grpc = grpc_](auto... call) { grpc->CompleteInstanceAsync(call...); })
        ->Start();
  }

  // A graph's first step waits for this.
  void RegisterGraphAsync(const tensorflow::RegisterGraphRequest* request,
                          tensorflow::RegisterGraphResponse* response,
                          StatusCallback done) override {
    Watched(route_, response, std::move(done),
            [grpc = grpc_, request](auto... rest) { grpc->RegisterGraphAsync(request, rest...); });
  }

  void GetStatusAsync(CallOptions* options, const tensorflow::GetStatusRequest* request,
                      tensorflow::GetStatusResponse* response, bool fail_fast,
                      StatusCallback done) override {
    grpc_->GetStatusAsync(options, request, response, fail_fast, std::move(done));
  }
  void RecvTensorAsync(CallOptions* options, const tensorflow::RecvTensorRequest* request,
                       tensorflow::TensorResponse* response, StatusCallback done) override {
    grpc_->RecvTensorAsync(options, request, response, std::move(done));
  }

#define TFWIRE_OVER_GRPC(Method)                                                             \
  void Method##Async(const tensorflow::Method##Request* request,                             \
                     tensorflow::Method##Response* response, StatusCallback done) override { \
    grpc_->Method##Async(request, response, std::move(done));                                \
  }
  TFWIRE_OVER_GRPC(CreateWorkerSession)
  TFWIRE_OVER_GRPC(DeregisterGraph)
  TFWIRE_OVER_GRPC(CleanupAll)
  TFWIRE_OVER_GRPC(Logging)
  TFWIRE_OVER_GRPC(Tracing)
  TFWIRE_OVER_GRPC(GetStepSequence)
#undef TFWIRE_OVER_GRPC

#define TFWIRE_CANCELLABLE_OVER_GRPC(Method)                                                 \
  void Method##Async(CallOptions* options, const tensorflow::Method##Request* request,       \
                     tensorflow::Method##Response* response, StatusCallback done) override { \
    grpc_->Method##Async(options, request, response, std::move(done));                       \
  }
  TFWIRE_CANCELLABLE_OVER_GRPC(DeleteWorkerSession)
  TFWIRE_CANCELLABLE_OVER_GRPC(RecvBuf)
  TFWIRE_CANCELLABLE_OVER_GRPC(CompleteGroup)
#undef TFWIRE_CANCELLABLE_OVER_GRPC

 private:
  const std::shared_ptr<WorkerInterface> grpc_;
  const std::shared_ptr<Route> route_;
};

// Shared with the eager clients, which outlive their cache of workers.
class Routes {
 public:
  Routes(std::shared_ptr<WorkerCacheInterface> grpc, const tfwire_endpoint* endpoint,
         tensorflow::ClusterDef cluster)
      : grpc_(std::move(grpc)), endpoint_(endpoint), cluster_(std::move(cluster)) {}

  std::shared_ptr<Route> To(const std::string& task) {
    std::lock_guard lock(mutex_);
    auto& route = routes_[task];
    if (!route) route = std::make_shared<Route>(endpoint_, grpc_, task, AddressOf(task));
    return route;
  }

 private:
  std::string AddressOf(const std::string& task) const {
    tensorflow::DeviceNameUtils::ParsedName name;
    tensorflow::DeviceNameUtils::ParseFullName(task, &name);
    for (const auto& job : cluster_.job()) {
      const auto address = job.tasks().find(name.task);
      if (job.name() == name.job && address != job.tasks().end()) return address->second;
    }
    return "";
  }

  const std::shared_ptr<WorkerCacheInterface> grpc_;
  const tfwire_endpoint* const endpoint_;
  const tensorflow::ClusterDef cluster_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Route>> routes_;
};

class Workers final : public tensorflow::WorkerCacheWrapper {
 public:
  Workers(std::shared_ptr<WorkerCacheInterface> grpc, const tfwire_endpoint* endpoint,
          const tensorflow::ClusterDef& cluster, const WorkerInterface* own)
      : WorkerCacheWrapper(grpc.get()),
        grpc_(grpc),
        routes_(std::make_shared<Routes>(grpc, endpoint, cluster)),
        own_(own) {}

  WorkerInterface* GetOrCreateWorker(const std::string& task) override {
    WorkerInterface* stock = grpc_->GetOrCreateWorker(task);
    if (stock == nullptr || stock == own_) return stock;
    const auto release = [grpc = grpc_, task](auto* stock) { grpc->ReleaseWorker(task, stock); };
    return new RemoteWorker({stock, release}, routes_->To(task));
  }

  void ReleaseWorker(const std::string& task, WorkerInterface* worker) override {
    worker == own_ ? grpc_->ReleaseWorker(task, worker)
                   : WorkerCacheInterface::ReleaseWorker(task, worker);
  }

  absl::Status GetEagerClientCache(
      std::unique_ptr<tensorflow::eager::EagerClientCache>* clients) override {
    TF_RETURN_IF_ERROR(grpc_->GetEagerClientCache(clients));
    *clients = NewEagerClients(std::move(*clients),
                               [routes = routes_](const auto& task) { return routes->To(task); });
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<WorkerCacheInterface> grpc_;
  const std::shared_ptr<Routes> routes_;
  const WorkerInterface* const own_;
};

}  // namespace

std::unique_ptr<WorkerCacheInterface> NewWorkers(std::unique_ptr<WorkerCacheInterface> grpc,
                                                 const tfwire_endpoint* endpoint,
                                                 const tensorflow::ClusterDef& cluster,
                                                 const WorkerInterface* own) {
  return std::make_unique<Workers>(std::move(grpc), endpoint, cluster, own);
}

}  // namespace tfwire
