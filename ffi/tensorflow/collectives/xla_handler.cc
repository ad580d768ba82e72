#include "collectives/xla_handler.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/node_call.h"
#include "collectives/pending.h"
#include "offload.h"
#include "status.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "xla/ffi/api/c_api.h"

namespace xla::ffi {
// The C name, XLA_FFI_GetApi, is not exported.
const XLA_FFI_Api* GetXlaFfiApi();
}  // namespace xla::ffi

namespace tfwire {
namespace {

XLA_FFI_Error* XlaError(const XLA_FFI_Api* api, const absl::Status& status) {
  if (status.ok()) return nullptr;
  const std::string message(status.message());
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                 static_cast<XLA_FFI_Error_Code>(status.code())};
  return api->XLA_FFI_Error_Create(&args);
}

// Has the call return a future, so that XLA's thread is free, and gives the function that ends it.
std::function<void(const absl::Status&)> ReturnFuture(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Future_Create_Args created{sizeof created, nullptr, nullptr};
  frame->api->XLA_FFI_Future_Create(&created);
  frame->future = created.future;
  return [api = frame->api, future = created.future](const absl::Status& status) {
    if (status.ok()) {
      XLA_FFI_Future_SetAvailable_Args args{XLA_FFI_Future_SetAvailable_Args_STRUCT_SIZE, nullptr,
                                            future};
      api->XLA_FFI_Future_SetAvailable(&args);
    } else {
      XLA_FFI_Future_SetError_Args args{XLA_FFI_Future_SetError_Args_STRUCT_SIZE, nullptr, future,
                                        XlaError(api, status)};
      api->XLA_FFI_Future_SetError(&args);
    }
  };
}

size_t ElementsOf(const XLA_FFI_Buffer& buffer) {
  size_t count = 1;
  for (int64_t i = 0; i < buffer.rank; ++i) count *= buffer.dims[i];
  return count;
}

const XLA_FFI_Buffer& OperandAt(const XLA_FFI_CallFrame* frame, size_t index) {
  return *static_cast<const XLA_FFI_Buffer*>(frame->args.args[index]);
}

const XLA_FFI_Buffer& ResultAt(const XLA_FFI_CallFrame* frame, size_t index) {
  return *static_cast<const XLA_FFI_Buffer*>(frame->rets.rets[index]);
}

// Takes the outcomes, and writes the counts of the last.
absl::Status FinishXlaCollective(const GroupRequest& request, size_t count,
                                 absl::Span<int64_t> counts) {
  for (size_t i = 0; i < count; ++i) {
    const tfwire_outcome* outcome = nullptr;
    const absl::Status status = CallStatus(tfwire_group_request_take(request.get(), i, &outcome));
    if (absl::IsInvalidArgument(status) && !counts.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          status.message(), ". Under XLA every rank must give the same number of rows"));
    }
    TF_RETURN_IF_ERROR(status);
    std::copy_n(outcome->counts, std::min(outcome->counts_len, counts.size()), counts.begin());
    tfwire_buffer_free(outcome->buffer);
  }
  return absl::OkStatus();
}

absl::Status RunXlaCollective(const tensorflow::NodeDef& node, XLA_FFI_CallFrame* frame) {
  const NodeCall call(node);
  tensorflow::DataTypeVector dtypes;
  TF_RETURN_IF_ERROR(GetNodeAttr(node, "T", &dtypes));
  const size_t count = dtypes.size();
  std::vector<Operand> operands;
  std::vector<tfwire_output> outputs;
  for (size_t i = 0; i < count; ++i) {
    const XLA_FFI_Buffer &input = OperandAt(frame, i), &result = ResultAt(frame, i);
    const size_t size = tensorflow::DataTypeSize(dtypes[i]);
    operands.push_back({dtypes[i],
                        {input.dims, input.dims + input.rank},
                        {input.data, ElementsOf(input) * size},
                        nullptr});
    // An empty result may have no address, which would ask for the pool.
    static char nothing;
    outputs.push_back({result.data != nullptr ? result.data : &nothing, ElementsOf(result) * size});
  }
  const XLA_FFI_Buffer &arguments = OperandAt(frame, count), &counted = ResultAt(frame, count);
  const absl::Span<int64_t> counts(static_cast<int64_t*>(counted.data), ElementsOf(counted));
  const absl::StatusOr<Group> group = call.FindGroup();
  TF_RETURN_IF_ERROR(group.status());
  const absl::StatusOr<GroupRequest> request = Submit(
      *group, call.ForCollective({static_cast<int64_t*>(arguments.data), ElementsOf(arguments)}),
      operands, outputs.data());
  TF_RETURN_IF_ERROR(request.status());
  if (tfwire_group_request_test(request->get()))
    return FinishXlaCollective(*request, count, counts);
  WhenComplete(*request, nullptr, [request = *request, count, counts, end = ReturnFuture(frame)] {
    end(FinishXlaCollective(request, count, counts));
  });
  return absl::OkStatus();
}

absl::Status RunXlaPlace(XLA_FFI_CallFrame* frame) {
  tfwire_place place;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_world_place(&place)));
  size_t index = 0;
  for (const size_t number : {place.rank, place.size, place.local_rank, place.local_size}) {
    *static_cast<int32_t*>(ResultAt(frame, index++).data) = number;
  }
  return absl::OkStatus();
}

absl::Status RunXlaNode(XLA_FFI_CallFrame* frame) {
  const auto* serialized = static_cast<const XLA_FFI_ByteSpan*>(frame->attrs.attrs[0]);
  tensorflow::NodeDef node;
  if (!node.ParseFromString(std::string(serialized->ptr, serialized->len))) {
    return Malformed("node");
  }
  *static_cast<int32_t*>(ResultAt(frame, frame->rets.size - 1).data) = 0;
  if (node.op() == "TfwirePlace") return RunXlaPlace(frame);
  if (node.op() == "TfwireCollective") return RunXlaCollective(node, frame);
  Offload(
      [call = NodeCall(node), end = ReturnFuture(frame)] { end(call.Compare(call.key, nullptr)); });
  return absl::OkStatus();
}

XLA_FFI_Error* HandleXlaCall(XLA_FFI_CallFrame* frame) {
  auto* const extension = frame->extension_start;
  if (extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    // XLA asks for the version first. Every release takes 0.1, and none a later one than its own.
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 1};
    metadata->traits = 0;
    return nullptr;
  }
  return XlaError(frame->api, RunXlaNode(frame));
}

}  // namespace

absl::Status RegisterXlaHandler() {
  static const bool is_registered = [] {
    XLA_FFI_Handler_Register_Args args{};
    args.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
    args.name = {kXlaTarget, std::strlen(kXlaTarget)};
    args.platform = {"Host", 4};
    args.bundle.execute = HandleXlaCall;
    return xla::ffi::GetXlaFfiApi()->XLA_FFI_Handler_Register(&args) == nullptr;
  }();
  return is_registered ? absl::OkStatus()
                       : absl::InternalError("tfwire: XLA has refused the collectives' handler");
}

}  // namespace tfwire
