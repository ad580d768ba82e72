#include "collectives/executor.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "collectives/remote_access.h"
#include "tensorflow/core/common_runtime/base_collective_executor.h"
#include "tensorflow/core/distributed_runtime/collective_param_resolver_distributed.h"
#include "tensorflow/core/distributed_runtime/device_resolver_distributed.h"
#include "tensorflow/core/distributed_runtime/rpc_collective_executor_mgr.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/nccl/collective_communicator.h"
#include "timer.h"

namespace tfwire {
namespace {

using tensorflow::CollectiveParams;
using tensorflow::StatusCallback;
using tensorflow::Tensor;

constexpr char kOurImplementation[] = "tfwire";

// The op in tfwire's words, if its algorithms cover it. Every member comes to the same answer.
std::optional<GroupCall> Translate(const CollectiveParams& params) {
  if (params.group.device_type != tensorflow::DEVICE_CPU || !params.run_group_initialization) {
    return std::nullopt;
  }
  GroupCall call;
  if (params.instance.type == tensorflow::GATHER_COLLECTIVE) {
    call.operation = "allgather";
  } else if (params.instance.type == tensorflow::BROADCAST_COLLECTIVE) {
    call.operation = "broadcast";
    if (params.is_source) call.arguments = {params.default_rank};
  } else if (params.instance.type == tensorflow::REDUCTION_COLLECTIVE && params.merge_op) {
    const std::string& merge = params.merge_op->type_string();
    call.operation = "allreduce";
    call.reduction = merge == "Add"       ? (params.final_op ? "average" : "sum")
                     : params.final_op    ? nullptr
                     : merge == "Mul"     ? "product"
                     : merge == "Minimum" ? "min"
                     : merge == "Maximum" ? "max"
                                          : nullptr;
  }
  return *call.operation && call.reduction ? std::optional(call) : std::nullopt;
}

// The op has allocated its output already. Pool memory takes its place, since fresh pages cost more
// than the collective does, unless the graph depends on where the output is.
absl::Status Deliver(tensorflow::OpKernelContext* op, GroupResult result) {
  Tensor &output = *op->mutable_output(0), &tensor = result.tensors.front();
  const auto& rows = result.counts;
  if (std::adjacent_find(rows.begin(), rows.end(), std::not_equal_to()) != rows.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "tfwire: the members gather unequal numbers of rows: ", absl::StrJoin(rows, ", ")));
  }
  const auto& attributes = op->op_kernel().def().attr();
  if (attributes.contains("_forward_input") || attributes.contains("_scoped_allocator")) {
    std::memcpy(output.data(), tensor.data(), output.TotalBytes());
  } else {
    output = std::move(tensor);
  }
  return absl::OkStatus();
}

class Executor final : public tensorflow::BaseCollectiveExecutor {
 public:
  template <typename... Base>
  explicit Executor(std::shared_ptr<Rosters> rosters, Base&&... base)
      : BaseCollectiveExecutor(std::forward<Base>(base)...), rosters_(std::move(rosters)) {}

  void StartAbort(const absl::Status& status) override {
    BaseCollectiveExecutor::StartAbort(status);
    rosters_->Abort(status);
  }

  // An op starts here, in case its algorithm blocks. Ours never do, and another thread would make
  // them a tenth slower.
  void RunClosure(std::function<void()> closure) override {
    has_stock_ops_ ? BaseCollectiveExecutor::RunClosure(std::move(closure)) : closure();
  }

  // Ours need only the group. That saves the gRPC call by which TensorFlow checks each instance.
  void CompleteParamsAsync(const tensorflow::DeviceAttributes& device, CollectiveParams* params,
                           tensorflow::CancellationManager* cancellation,
                           StatusCallback done) override {
    const std::optional<Group> known = rosters_->Find(params->group.group_key);
    if (!Translate(*params) || (known && *known == nullptr)) {
      return CompleteStockParams(device, params, cancellation, done);
    }
    if (!known) done = WithTimeout(*params, "waiting for other workers", std::move(done));
    // The device and its attributes outlive any op.
    const auto decided = [this, &device, params, cancellation, done](const absl::Status& status) {
      if (!status.ok()) return done(FirstCause(status));
      if (*rosters_->Find(params->group.group_key) == nullptr) {
        return CompleteStockParams(device, params, cancellation, done);
      }
      params->instance.impl_details.collective_name = kOurImplementation;
      done(status);
    };
    cem_->GetParamResolver()->CompleteGroupAsync(
        device, &params->group, cancellation,
        [this, &device, params, cancellation, decided, is_new = !known](absl::Status status) {
          const auto& members = params->group.members;
          if (status.ok() && is_new) status = NoteIncarnations(members);
          if (!status.ok()) return decided(status);
          const auto is_own = [&](const auto& it) { return it.device.name() == device.name(); };
          params->default_rank =
              std::find_if(members.begin(), members.end(), is_own) - members.begin();
          rosters_->Decide(params->group, params->default_rank, cancellation, decided);
        });
  }

  void ExecuteAsync(tensorflow::OpKernelContext* op, const CollectiveParams* params,
                    const std::string& key, StatusCallback done) override {
    if (params->instance.impl_details.collective_name != kOurImplementation) {
      has_stock_ops_ = true;
      return BaseCollectiveExecutor::ExecuteAsync(op, params, key, std::move(done));
    }
    const Group group = rosters_->Find(params->group.group_key).value_or(nullptr);
    if (group == nullptr) {
      return done(absl::AbortedError("tfwire: the cluster has changed since this op first ran"));
    }
    GroupCall call = *Translate(*params);
    call.name = absl::StrCat("instance ", key, " of step ", step_id_);
    const bool only_receives =
        params->instance.type == tensorflow::BROADCAST_COLLECTIVE && !params->is_source;
    Tensor tensor = only_receives ? *op->mutable_output(0) : op->input(0);
    // TensorFlow gathers a scalar as one row.
    if (params->instance.type == tensorflow::GATHER_COLLECTIVE && tensor.dims() == 0) {
      (void)tensor.CopyFrom(op->input(0), {1});
    }
    RunOn(group, call, {tensor}, op->cancellation_manager(),
          [this, op, done = WithTimeout(*params, "during execution", std::move(done))](
              absl::StatusOr<GroupResult> result) {
            done(result.ok() ? Deliver(op, *std::move(result)) : FirstCause(result.status()));
          });
  }

 private:
  void CompleteStockParams(const tensorflow::DeviceAttributes& device, CollectiveParams* params,
                           tensorflow::CancellationManager* cancellation, StatusCallback done) {
    has_stock_ops_ = true;
    RunClosure([this, &device, params, cancellation, done = std::move(done)] {
      BaseCollectiveExecutor::CompleteParamsAsync(device, params, cancellation, done);
    });
  }

  // TensorFlow does this where it checks an instance. Its health check tells a restart by them.
  absl::Status NoteIncarnations(const std::vector<tensorflow::CollGroupMember>& members) {
    std::vector<tensorflow::DeviceAttributes> devices;
    for (const auto& member : members) devices.push_back(member.device);
    return cem_->GetDeviceResolver()->UpdateDeviceAttributes(devices);
  }

  // Aborts, as TensorFlow does, unless `done` is called within the op's timeout.
  StatusCallback WithTimeout(const CollectiveParams& params, const char* when,
                             StatusCallback done) {
    const float seconds = params.instance.impl_details.timeout_seconds;
    if (!(seconds > 0)) return done;
    Ref();
    const std::shared_ptr<Executor> self(this, [](Executor* it) { it->Unref(); });
    const auto is_over = std::make_shared<std::atomic<bool>>(false);
    const auto timer = StartTimer(std::chrono::duration<double>(seconds), [self, is_over, when] {
      if (*is_over) return;
      self->StartAbort(
          absl::DeadlineExceededError(absl::StrCat("Collective has timed out ", when, ".")));
    });
    if (!timer.ok()) StartAbort(timer.status());
    return [is_over, timer, done = std::move(done)](const absl::Status& status) {
      *is_over = true;
      done(status);
    };
  }

  absl::Status FirstCause(const absl::Status& status) {
    tensorflow::mutex_lock lock(status_mu_);
    return status_.ok() ? status : status_;
  }

  const std::shared_ptr<Rosters> rosters_;
  std::atomic<bool> has_stock_ops_ = false;
};

class CollectiveMgr final : public tensorflow::RpcCollectiveExecutorMgr {
 public:
  template <typename... Base>
  explicit CollectiveMgr(const tfwire_endpoint* endpoint, Base&&... base)
      : RpcCollectiveExecutorMgr(std::forward<Base>(base)...),
        endpoint_(endpoint),
        rosters_(std::make_shared<Rosters>(endpoint, worker_cache_)) {}

  const std::shared_ptr<Rosters>& rosters() const { return rosters_; }

 protected:
  tensorflow::CollectiveExecutor* Create(int64_t step_id) override {
    auto* access = new RemoteAccess(endpoint_, dev_mgr_, dev_resolver_.get(), work_queue_,
                                    worker_cache_, step_id, task_name_);
    return new Executor(rosters_, this, access, step_id, dev_mgr_, work_queue_);
  }

 private:
  const tfwire_endpoint* const endpoint_;
  const std::shared_ptr<Rosters> rosters_;
};

}  // namespace

std::unique_ptr<tensorflow::CollectiveExecutorMgrInterface> NewCollectiveMgr(
    const tensorflow::ConfigProto& config, const tensorflow::DeviceMgr* devices,
    tensorflow::WorkerCacheInterface* workers, const tfwire_endpoint* endpoint) {
  std::string task;
  tensorflow::DeviceNameUtils::GetTaskName(devices->ListDevices().front()->parsed_name(), &task);
  auto nccl = tensorflow::MaybeCreateNcclCommunicator(config);
  auto device_resolver = std::make_unique<tensorflow::DeviceResolverDistributed>(devices);
  auto parameter_resolver = std::make_unique<tensorflow::CollectiveParamResolverDistributed>(
      config, devices, device_resolver.get(), nccl.get(), workers, task);
  return std::make_unique<CollectiveMgr>(endpoint, config, devices, std::move(device_resolver),
                                         std::move(parameter_resolver), std::move(nccl), workers,
                                         task);
}

std::shared_ptr<Rosters> RostersOf(tensorflow::CollectiveExecutorMgrInterface* manager) {
  const auto* ours = dynamic_cast<CollectiveMgr*>(manager);
  return ours == nullptr ? nullptr : ours->rosters();
}

}  // namespace tfwire
