// What the ops on embedding tables have in common.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tfwire.h"

// An op's first inputs are its tables' variables, which these attributes describe as in
// `tfwire_table`. A dynamic table's variable is empty, and only orders the ops and takes the
// gradient. `generations` are those of an elastic job for which the tables are laid out.
#define TFWIRE_TABLES_OP(name)             \
  REGISTER_OP(name)                        \
      .Input("tables: N * resource")       \
      .Attr("N: int >= 1")                 \
      .Attr("names: list(string)")         \
      .Attr("dimensions: list(int)")       \
      .Attr("owners: list(int)")           \
      .Attr("dynamics: list(int)")         \
      .Attr("rows: list(int)")             \
      .Attr("dtypes: list({float, half})") \
      .Attr("generations: list(int) = []") \
      .SetIsStateful()

namespace tfwire::embedding {

// Tables as the C ABI takes them. It keeps their shards alive.
struct HeldTables {
  std::vector<tfwire_table> views;
  std::vector<tensorflow::Tensor> shards;
  std::vector<tensorflow::core::RefCountPtr<tensorflow::Var>> variables;
};

// The attributes of a `TFWIRE_TABLES_OP`.
class Tables {
 public:
  explicit Tables(tensorflow::OpKernelConstruction* c);

  int size() const { return names_.size(); }

  // Fails if the job's ranks have changed since a table was laid out. It would have other ids'
  // rows.
  absl::Status CheckLayout() const;

  // A variable that is not initialized gives an empty shard, which libtfwire reports to all ranks.
  HeldTables Hold(tensorflow::OpKernelContext* c) const;

  // Calls `use` with the tables, while no other op changes the first one's variable. It must not
  // wait for another rank.
  absl::Status Use(tensorflow::OpKernelContext* c,
                   absl::FunctionRef<absl::Status(absl::Span<const tfwire_table>)> use) const;

 private:
  // TensorFlow deprecates the type, and still has it in every variable.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  using VariableLock = std::unique_lock<tensorflow::mutex>;
#pragma GCC diagnostic pop

  // Fills in a table of `held`. A static one's variable stays locked while the result lives.
  VariableLock Add(tensorflow::OpKernelContext* c, int i, HeldTables& held) const;

  std::vector<std::string> names_;
  std::vector<int64_t> dimensions_, owners_, dynamics_, rows_, generations_;
  tensorflow::DataTypeVector dtypes_;
};

tfwire_floats Floats(const tensorflow::Tensor& tensor);

// Makes `memory` an output: a vector, or a matrix if there is a `dimension`.
void Yield(tensorflow::OpKernelContext* c, int output, const tfwire_memory& memory,
           int64_t dimension = 0);

// An op that waits for the other ranks, on a thread that is not one of TensorFlow's.
class ExchangeOp : public tensorflow::AsyncOpKernel {
 public:
  explicit ExchangeOp(tensorflow::OpKernelConstruction* c);
  void ComputeAsync(tensorflow::OpKernelContext* c, DoneCallback done) final;

 private:
  // For an op that has tables.
  virtual absl::Status CheckLayout() const { return absl::OkStatus(); }
  virtual tfwire_status Exchange(tensorflow::OpKernelContext* c,
                                 const tfwire_exchange& exchange) = 0;

  std::string key_;
  bool is_keyed_by_iteration_ = false;
};

// The attributes of an `ExchangeOp`. An eager one has a key, and any other goes by its node's name.
#define TFWIRE_EXCHANGE \
  Attr("key: string").Attr("is_keyed_by_iteration: bool").SetIsDistributedCommunication()

}  // namespace tfwire::embedding
