// The server behind every protocol of ours. Loading this file registers it.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "calls/dispatch.h"
#include "calls/workers.h"
#include "collectives/executor.h"
#include "protocol.h"
#include "rendezvous.h"
#include "status.h"
#include "tensorflow/core/distributed_runtime/rpc/grpc_server_lib.h"
#include "worker.h"

namespace tfwire {
namespace {

using tensorflow::ServerDef;

// The host by which the cluster knows this task. GrpcServer says "localhost" once a port is given.
std::string OwnHost(const ServerDef& definition) {
  for (const auto& job : definition.cluster().job()) {
    const auto task = job.tasks().find(definition.task_index());
    if (job.name() != definition.job_name() || task == job.tasks().end()) continue;
    const std::vector<std::string> replicas = absl::StrSplit(task->second, ',');
    const std::string& address = replicas[definition.replica() % replicas.size()];
    if (std::string host = address.substr(0, address.rfind(':')); !host.empty()) return host;
  }
  return "localhost";
}

class Server final : public tensorflow::GrpcServer {
 public:
  explicit Server(const ServerDef& definition)
      : GrpcServer(definition, tensorflow::Env::Default()) {}
  ~Server() override { tfwire_endpoint_free(endpoint_); }

  absl::Status Open(tensorflow::DeviceMgr* devices) {
    if (absl::Status status = OpenEndpoint(); !status.ok()) return status;
    tensorflow::GrpcServerOptions options;
    options.local_device_mgr = devices;
    options.rendezvous_mgr_func = [this](const tensorflow::WorkerEnv* env) {
      return new RendezvousMgr(env, endpoint_);
    };
    options.collective_mgr_func = [this](const auto& config, const auto* env, auto* workers) {
      return NewCollectiveMgr(config, env->device_mgr, workers, endpoint_).release();
    };
    options.worker_func = [this](auto* env, const auto& config) {
      const char* ticket = "";
      if (endpoint_ != nullptr) tfwire_endpoint_ticket(endpoint_, &ticket);
      return std::make_unique<Worker>(env, config, ticket);
    };
    if (endpoint_ != nullptr) tfwire_endpoint_take_calls(endpoint_, ServeCall, this);
    return Init(options);
  }

  // The base class silently puts the stock collectives back.
  absl::Status UpdateServerDef(const ServerDef& definition) override {
    if (absl::Status status = GrpcServer::UpdateServerDef(definition); !status.ok()) return status;
    auto collectives =
        NewCollectiveMgr(definition.default_session_config(), worker_env()->device_mgr,
                         master_env()->worker_cache, endpoint_);
    master_env()->collective_executor_mgr = collectives.get();
    worker_env()->collective_executor_mgr = std::move(collectives);
    return absl::OkStatus();
  }

 private:
  absl::Status WorkerCacheFactory(const tensorflow::WorkerCacheFactoryOptions& options,
                                  tensorflow::WorkerCacheInterface** workers) override {
    const absl::Status status = GrpcServer::WorkerCacheFactory(options, workers);
    if (!status.ok() || endpoint_ == nullptr) return status;
    std::unique_ptr<tensorflow::WorkerCacheInterface> grpc(*workers);
    *workers = NewWorkers(std::move(grpc), endpoint_, options.cluster_def, worker_impl()).release();
    return status;
  }

  absl::Status OpenEndpoint() {
    const ServerDef& definition = server_def();
    const std::string transport(absl::StripPrefix(definition.protocol(), kProtocolPrefix));
    const std::string task =
        absl::StrCat("/job:", definition.job_name(), "/replica:", definition.replica(),
                     "/task:", definition.task_index());
    const tfwire_status opened = tfwire_endpoint_open(
        task.c_str(), OwnHost(definition).c_str(),
        transport == kAnyTransport ? nullptr : transport.c_str(), Serve, this, &endpoint_);
    if (opened == TFWIRE_OK || opened == TFWIRE_NO_ROUTE) return absl::OkStatus();
    return {
        static_cast<absl::StatusCode>(opened),
        absl::StrCat("tfwire: cannot start ", definition.protocol(), ": ", tfwire_last_error())};
  }

  // No peer has the ticket before the server has started, so the worker is there.
  static void Serve(void* server, tfwire_request* request, tfwire_bytes key) {
    static_cast<Worker*>(static_cast<Server*>(server)->worker_impl())->Serve(request, View(key));
  }

  static void ServeCall(void* context, tfwire_call* call, tfwire_bytes method, uint64_t lane,
                        const tfwire_received* request) {
    auto* server = static_cast<Server*>(context);
    Dispatch(std::make_shared<IncomingCall>(call, *request), View(method), lane, server,
             server->worker_impl());
  }

  // Null if gRPC is to carry everything.
  tfwire_endpoint* endpoint_ = nullptr;
};

class ServerFactory final : public tensorflow::ServerFactory {
 public:
  // Any name, so that a wrong one gets the list of right ones.
  bool AcceptsOptions(const ServerDef& definition) override {
    return absl::StartsWith(definition.protocol(), kProtocolPrefix);
  }

  absl::Status NewServer(const ServerDef& definition, const Options& options,
                         std::unique_ptr<tensorflow::ServerInterface>* out) override {
    auto server = std::make_unique<Server>(definition);
    const absl::Status status = server->Open(options.local_device_mgr);
    if (status.ok()) *out = std::move(server);
    return status;
  }
};

[[maybe_unused]] const bool kServerIsRegistered =
    (tensorflow::ServerFactory::Register("TFWIRE_SERVER", new ServerFactory), true);

}  // namespace
}  // namespace tfwire
