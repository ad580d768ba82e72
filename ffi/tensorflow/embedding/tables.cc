#include "embedding/tables.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/group.h"

#include "offload.h"
#include "pool_buffer.h"
#include "status.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace tfwire::embedding {
namespace {

// As TensorFlow's own sparse ops do it: from now on dense reads copy, and rows change in place.
// The caller holds the variable's mutex.
tensorflow::Tensor SparseAccess(tensorflow::OpKernelContext* c, tensorflow::Var& variable,
                                tensorflow::DataType dtype) {
  tensorflow::Tensor& tensor = *variable.tensor();
  if (!variable.is_initialized || tensor.dtype() != dtype) return {};
  if (!variable.copy_on_read_mode && !tensor.RefCountIsOne()) {
    tensorflow::Tensor copy(tensor.dtype(), tensor.shape());
    if (!copy.IsInitialized()) {
      c->SetStatus(absl::ResourceExhaustedError(
          "tfwire: no memory to copy a table whose values another tensor shares"));
      return {};
    }
    tensorflow::tensor::DeepCopy(tensor, &copy);
    tensor = std::move(copy);
  }
  variable.copy_on_read_mode = true;
  return tensor;
}

}  // namespace

Tables::Tables(tensorflow::OpKernelConstruction* c) {
  int count = 0;
  OP_REQUIRES_OK(c, c->GetAttr("N", &count));
  OP_REQUIRES_OK(c, c->GetAttr("names", &names_));
  for (const auto& [name, list] : {std::pair{"dimensions", &dimensions_},
                                   {"owners", &owners_},
                                   {"dynamics", &dynamics_},
                                   {"rows", &rows_}}) {
    OP_REQUIRES_OK(c, c->GetAttr(name, list));
    OP_REQUIRES(c, size() == count && list->size() == names_.size(),
                absl::InvalidArgumentError(absl::StrCat("each table needs names and ", name)));
  }
  OP_REQUIRES_OK(c, c->GetAttr("dtypes", &dtypes_));
  dtypes_.resize(count, tensorflow::DT_FLOAT);
  OP_REQUIRES_OK(c, c->GetAttr("generations", &generations_));
  generations_.resize(count);
}

absl::Status Tables::CheckLayout() const {
  tfwire_generation current{};
  // Outside a job there is no layout that a table could contradict.
  if (tfwire_world_generation(&current) != TFWIRE_OK) return absl::OkStatus();
  for (int i = 0; i < size(); ++i) {
    if (generations_[i] == static_cast<int64_t>(current.number)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "tfwire: table \"", names_[i],
        "\" is not laid out for the job's present ranks. It must be in the elastic state with its "
        "optimizer, and a concrete function that uses it must be traced again after each change"));
  }
  return absl::OkStatus();
}

HeldTables Tables::Hold(tensorflow::OpKernelContext* c) const {
  HeldTables held;
  held.views.resize(size());
  for (int i = 0; i < size(); ++i) Add(c, i, held);
  return held;
}

absl::Status Tables::Use(
    tensorflow::OpKernelContext* c,
    absl::FunctionRef<absl::Status(absl::Span<const tfwire_table>)> use) const {
  TF_RETURN_IF_ERROR(CheckLayout());
  HeldTables held;
  held.views.resize(size());
  for (int i = 1; i < size(); ++i) Add(c, i, held);
  const VariableLock lock = Add(c, 0, held);
  return use(held.views);
}

Tables::VariableLock Tables::Add(tensorflow::OpKernelContext* c, int i, HeldTables& held) const {
  tfwire_table& view = held.views[i];
  view.name = names_[i].c_str();
  view.dimension = dimensions_[i];
  view.owner = owners_[i];
  const bool is_static_half = dynamics_[i] == 0 && dtypes_[i] == tensorflow::DT_HALF;
  view.dynamic = is_static_half ? TFWIRE_STATIC_FLOAT16 : dynamics_[i];
  view.rows = rows_[i];
  const auto handle = c->input(i).unaligned_flat<tensorflow::ResourceHandle>();
  tensorflow::core::RefCountPtr<tensorflow::Var> variable;
  if (dynamics_[i] != 0 || handle.size() != 1 || !LookupResource(c, handle(0), &variable).ok()) {
    return {};
  }
  VariableLock lock(*variable->mu());
  const tensorflow::Tensor& shard =
      held.shards.emplace_back(SparseAccess(c, *variable, dtypes_[i]));
  view.shard = static_cast<float*>(shard.data());
  view.shard_len = shard.NumElements();
  held.variables.push_back(std::move(variable));
  return lock;
}

tfwire_floats Floats(const tensorflow::Tensor& tensor) {
  return {static_cast<const float*>(tensor.data()), static_cast<size_t>(tensor.NumElements())};
}

void Yield(tensorflow::OpKernelContext* c, int output, const tfwire_memory& memory,
           int64_t dimension) {
  const tensorflow::DataType dtype = c->expected_output_dtype(output);
  const int64_t len = memory.len / tensorflow::DataTypeSize(dtype);
  tensorflow::TensorShape shape({dimension > 0 ? len / dimension : len});
  if (dimension > 0) shape.AddDim(dimension);
  c->set_output(output,
                tensorflow::Tensor(dtype, std::move(shape),
                                   PoolBuffer::Adopt(memory.buffer, memory.data, memory.len)));
}

ExchangeOp::ExchangeOp(tensorflow::OpKernelConstruction* c) : AsyncOpKernel(c) {
  OP_REQUIRES_OK(c, c->GetAttr("key", &key_));
  OP_REQUIRES_OK(c, c->GetAttr("is_keyed_by_iteration", &is_keyed_by_iteration_));
}

void ExchangeOp::ComputeAsync(tensorflow::OpKernelContext* c, DoneCallback done) {
  const bool is_eager = !key_.empty();
  const auto run = [this, c, is_eager]() -> absl::Status {
    tfwire_group* world = nullptr;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_world_group(nullptr, 0, &world)));
    const Group group = AdoptGroup(world);
    TF_RETURN_IF_ERROR(CheckLayout());
    std::string key = MatchName(name(), key_, false);
    if (is_keyed_by_iteration_) absl::StrAppend(&key, " #", c->frame_iter().iter_id);
    StepWait wait(c->cancellation_manager());
    return CallStatus(Exchange(c, {world, key.c_str(), is_eager, StepWait::IsCancelled, &wait}));
  };
  auto finish = [c, run, done = std::move(done)] {
    OP_REQUIRES_OK_ASYNC(c, run(), done);
    done();
  };
  is_eager ? finish() : Offload(std::move(finish));
}

}  // namespace tfwire::embedding
