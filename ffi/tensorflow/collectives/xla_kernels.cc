// Lowers tfwire's ops to the custom call of xla_handler.h.

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "collectives/node_call.h"
#include "collectives/xla_handler.h"
#include "status.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "xla/hlo/builder/xla_builder.h"
#include "xla/shape_util.h"

namespace tfwire {
namespace {

absl::Status CannotCompile(absl::string_view what) {
  return absl::InvalidArgumentError(
      absl::StrCat("XLA cannot compile tfwire's ", what, ": set jit_compile=False"));
}

// The token of the last call in one computation. XLA keeps no order between calls but that of their
// data, and runs only a few at once, so ranks that chose different orders could wait for ever.
struct XlaChain : tensorflow::ResourceBase {
  std::string DebugString() const override { return "tfwire's chain of calls"; }
  xla::XlaOp token;
};

// The ranks compile apart, and must agree on the order of the elements.
xla::Shape RowMajor(xla::PrimitiveType type, absl::Span<const int64_t> dimensions) {
  return xla::ShapeUtil::MakeShapeWithDescendingLayout(type, dimensions);
}

// An MLIR dictionary.
std::string XlaAttributes(tensorflow::NodeDef node) {
  node.clear_input();
  node.clear_experimental_debug_info();
  std::string text = "{node = \"";
  for (const unsigned char byte : node.SerializeAsString()) {
    absl::StrAppendFormat(&text, "\\%02X", byte);
  }
  return text + "\"}";
}

// Shapes are fixed now, so every rank is taken to give as many rows as this one.
absl::StatusOr<std::vector<xla::Shape>> CollectiveResults(const NodeCall& call,
                                                          absl::Span<const xla::Shape> inputs) {
  if (call.operation == "join") return CannotCompile("join");
  const bool has_counts = call.operation == "allgather" || call.operation == "alltoall";
  int64_t rank = 0, size = 0;
  if (has_counts || call.operation == "reducescatter") {
    tfwire_place place;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_world_place(&place)));
    const auto& ranks = call.ranks;
    size = ranks.empty() ? place.size : ranks.size();
    rank = ranks.empty() ? place.rank
                         : std::find(ranks.begin(), ranks.end(), place.rank) - ranks.begin();
  }
  std::vector<xla::Shape> results;
  for (const xla::Shape& input : inputs.first(inputs.size() - 1)) {
    std::vector<int64_t> sizes(input.dimensions().begin(), input.dimensions().end());
    if (!sizes.empty() && call.operation == "allgather") sizes[0] *= size;
    if (!sizes.empty() && call.operation == "reducescatter") {
      sizes[0] = sizes[0] / size + (rank < sizes[0] % size);
    }
    results.push_back(RowMajor(input.element_type(), sizes));
  }
  results.push_back(RowMajor(xla::S64, {has_counts ? size : 0}));
  return results;
}

class XlaNodeOp final : public tensorflow::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(tensorflow::XlaOpKernelContext* c) override { OP_REQUIRES_OK(c, Lower(c)); }

 private:
  absl::Status Lower(tensorflow::XlaOpKernelContext* c) {
    TF_RETURN_IF_ERROR(RegisterXlaHandlers());
    const NodeCall call(def());
    std::vector<xla::XlaOp> operands;
    std::vector<xla::Shape> inputs, results;
    for (int i = 0; i < c->num_inputs(); ++i) {
      const absl::StatusOr<xla::Shape> shape = c->InputXlaShape(i);
      TF_RETURN_IF_ERROR(shape.status());
      if (!shape->is_static()) {
        return CannotCompile(
            absl::StrCat(call.operation, " of a tensor whose shape depends on data"));
      }
      operands.push_back(c->Input(i));
      inputs.push_back(RowMajor(shape->element_type(), shape->dimensions()));
    }
    const xla::Shape int32 = RowMajor(xla::S32, {});
    if (type_string() == "TfwireCollective") {
      const absl::StatusOr<std::vector<xla::Shape>> shapes = CollectiveResults(call, inputs);
      TF_RETURN_IF_ERROR(shapes.status());
      results = *shapes;
    } else {
      results.assign(c->num_outputs(), int32);
    }

    XlaChain* chain = nullptr;
    tensorflow::OpKernelContext* const compilation = c->op_kernel_context();
    TF_RETURN_IF_ERROR(compilation->step_container()->LookupOrCreate<XlaChain>(
        compilation->resource_manager(), "tfwire", &chain, [](XlaChain** created) {
          *created = new XlaChain;
          return absl::OkStatus();
        }));
    const tensorflow::core::ScopedUnref unref(chain);
    const bool has_token = chain->token.valid() && chain->token.builder() == c->builder();
    operands.push_back(has_token ? chain->token : xla::ConstantR0<int32_t>(c->builder(), 0));
    inputs.push_back(int32);
    results.push_back(int32);

    const xla::XlaOp tuple = xla::CustomCallWithLayout(
        c->builder(), kXlaTarget, operands, xla::ShapeUtil::MakeTupleShape(results), inputs,
        XlaAttributes(def()), /*has_side_effect=*/true, {}, nullptr, xla::SCHEDULE_NONE,
        xla::API_VERSION_TYPED_FFI);
    for (int i = 0; i < c->num_outputs(); ++i) c->SetOutput(i, xla::GetTupleElement(tuple, i));
    chain->token = xla::GetTupleElement(tuple, c->num_outputs());
    return absl::OkStatus();
  }
};

// As ordinary kernels, since REGISTER_XLA_OP is ignored once the process has run any op.
#define TFWIRE_REGISTER_XLA(op)                                       \
  REGISTER_KERNEL_BUILDER(Name(op).Device("XLA_CPU_JIT"), XlaNodeOp); \
  REGISTER_KERNEL_BUILDER(Name(op).Device("XLA_GPU_JIT"), XlaNodeOp)

TFWIRE_REGISTER_XLA("TfwireCollective");
TFWIRE_REGISTER_XLA("TfwireCompare");
TFWIRE_REGISTER_XLA("TfwirePlace");

}  // namespace
}  // namespace tfwire
