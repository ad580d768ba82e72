#include "collectives/xla_handler.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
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

// Where a call's buffers are: on the GPU of this stream, or without one in host memory.
using XlaStream = std::optional<void*>;

template <typename T>
absl::StatusOr<std::vector<T>> ReadBuffer(const XLA_FFI_Buffer& buffer, XlaStream stream) {
  std::vector<T> values(ElementsOf(buffer));
  const size_t len = values.size() * sizeof(T);
  if (stream) {
    TF_RETURN_IF_ERROR(
        CallStatus(tfwire_gpu_copy({buffer.data, len, TFWIRE_MEMORY_CUDA},
                                   {values.data(), len, TFWIRE_MEMORY_HOST}, *stream)));
  } else {
    std::copy_n(static_cast<const T*>(buffer.data), values.size(), values.begin());
  }
  return values;
}

template <typename T>
absl::Status WriteBuffer(std::vector<T> values, const XLA_FFI_Buffer& buffer, XlaStream stream) {
  const size_t len = values.size() * sizeof(T);
  if (stream) {
    return CallStatus(tfwire_gpu_copy({values.data(), len, TFWIRE_MEMORY_HOST},
                                      {buffer.data, len, TFWIRE_MEMORY_CUDA}, *stream));
  }
  std::copy(values.begin(), values.end(), static_cast<T*>(buffer.data));
  return absl::OkStatus();
}

// Takes the outcomes, and writes the counts of the last. The buffer's `dims` may be gone by now.
absl::Status FinishXlaCollective(const GroupRequest& request, size_t count,
                                 const XLA_FFI_Buffer& counted, size_t ranks, XlaStream stream) {
  absl::StatusOr<std::vector<int64_t>> counts = TakeCounts(request, count);
  if (absl::IsInvalidArgument(counts.status()) && ranks > 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        counts.status().message(), ". Under XLA every rank must give the same number of rows"));
  }
  TF_RETURN_IF_ERROR(counts.status());
  counts->resize(ranks);
  return WriteBuffer(*std::move(counts), counted, stream);
}

absl::StatusOr<GroupRequest> StartXlaCollective(const NodeCall& node,
                                                const tensorflow::DataTypeVector& dtypes,
                                                XLA_FFI_CallFrame* frame, XlaStream stream) {
  std::vector<Operand> operands;
  std::vector<tfwire_output> outputs;
  std::vector<tfwire_gpu_output> gpu_outputs;
  for (size_t i = 0; i < dtypes.size(); ++i) {
    const XLA_FFI_Buffer &input = OperandAt(frame, i), &result = ResultAt(frame, i);
    const size_t size = tensorflow::DataTypeSize(dtypes[i]), len = ElementsOf(result) * size;
    operands.push_back({dtypes[i],
                        {input.dims, input.dims + input.rank},
                        {input.data, ElementsOf(input) * size},
                        nullptr});
    // An empty result may have no address, which would ask for the pool.
    static char nothing;
    if (stream) {
      gpu_outputs.push_back({result.data, len, nullptr, nullptr});
    } else {
      outputs.push_back({result.data != nullptr ? result.data : &nothing, len});
    }
  }
  const auto arguments = ReadBuffer<int64_t>(OperandAt(frame, dtypes.size()), stream);
  TF_RETURN_IF_ERROR(arguments.status());
  const absl::StatusOr<Group> group = node.FindGroup();
  TF_RETURN_IF_ERROR(group.status());
  const GroupCall call = node.ForCollective(*arguments);
  if (!stream) return Submit(*group, call, operands, outputs.data());
  if (node.operation != "barrier") {
    return SubmitOnGpu(*group, call, operands, gpu_outputs.data(), *stream);
  }
  // Its tensor is empty. Reading the token waits for the work before it.
  TF_RETURN_IF_ERROR(ReadBuffer<int32_t>(OperandAt(frame, frame->args.size - 1), stream).status());
  return Submit(*group, call, operands, nullptr);
}

absl::Status RunXlaCollective(const tensorflow::NodeDef& node, XLA_FFI_CallFrame* frame,
                              XlaStream stream) {
  tensorflow::DataTypeVector dtypes;
  TF_RETURN_IF_ERROR(GetNodeAttr(node, "T", &dtypes));
  const absl::StatusOr<GroupRequest> request =
      StartXlaCollective(NodeCall(node), dtypes, frame, stream);
  TF_RETURN_IF_ERROR(request.status());
  const size_t count = dtypes.size();
  const auto finish = [request = *request, count, counted = ResultAt(frame, count),
                       ranks = ElementsOf(ResultAt(frame, count)), stream] {
    return FinishXlaCollective(request, count, counted, ranks, stream);
  };
  if (tfwire_group_request_test(request->get())) return finish();
  if (!stream) {
    WhenComplete(*request, nullptr, [finish, end = ReturnFuture(frame)] { end(finish()); });
    return absl::OkStatus();
  }
  // On a GPU only the handler's own result can stop the kernels that follow, so it waits.
  const auto completion = std::make_shared<absl::Notification>();
  WhenComplete(*request, nullptr, [completion] { completion->Notify(); });
  completion->WaitForNotification();
  return finish();
}

absl::Status RunXlaPlace(XLA_FFI_CallFrame* frame, XlaStream stream) {
  tfwire_place place;
  TF_RETURN_IF_ERROR(CallStatus(tfwire_world_place(&place)));
  size_t index = 0;
  for (const int32_t number : {place.rank, place.size, place.local_rank, place.local_size}) {
    TF_RETURN_IF_ERROR(WriteBuffer<int32_t>({number}, ResultAt(frame, index++), stream));
  }
  return absl::OkStatus();
}

absl::Status RunXlaNode(XLA_FFI_CallFrame* frame, XlaStream stream) {
  const auto* serialized = static_cast<const XLA_FFI_ByteSpan*>(frame->attrs.attrs[0]);
  tensorflow::NodeDef node;
  if (!node.ParseFromString(std::string(serialized->ptr, serialized->len))) {
    return Malformed("node");
  }
  // Nothing looks at a token's value, and on a GPU setting it would cost a wait.
  if (!stream) *static_cast<int32_t*>(ResultAt(frame, frame->rets.size - 1).data) = 0;
  if (node.op() == "TfwirePlace") return RunXlaPlace(frame, stream);
  if (node.op() == "TfwireCollective") return RunXlaCollective(node, frame, stream);
  const NodeCall call(node);
  if (stream) return call.Compare(call.key, nullptr);
  Offload([call, end = ReturnFuture(frame)] { end(call.Compare(call.key, nullptr)); });
  return absl::OkStatus();
}

template <bool kIsOnGpu>
XLA_FFI_Error* HandleXlaCall(XLA_FFI_CallFrame* frame) {
  auto* const extension = frame->extension_start;
  if (extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    // XLA asks for the version first. Every release takes 0.1, and none a later one than its own.
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 1};
    // Without the trait for it, the call is never recorded into a CUDA graph.
    metadata->traits = 0;
    return nullptr;
  }
  XlaStream stream;
  if (kIsOnGpu) {
    XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx, nullptr};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_Stream_Get(&args)) return error;
    stream = args.stream;
  }
  return XlaError(frame->api, RunXlaNode(frame, stream));
}

bool RegisterFor(const char* platform, XLA_FFI_Handler* handler) {
  XLA_FFI_Handler_Register_Args args{};
  args.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
  args.name = {kXlaTarget, std::strlen(kXlaTarget)};
  args.platform = {platform, std::strlen(platform)};
  args.bundle.execute = handler;
  return xla::ffi::GetXlaFfiApi()->XLA_FFI_Handler_Register(&args) == nullptr;
}

}  // namespace

absl::Status RegisterXlaHandlers() {
  static const bool are_registered =
      RegisterFor("Host", HandleXlaCall<false>) && RegisterFor("CUDA", HandleXlaCall<true>);
  return are_registered ? absl::OkStatus()
                        : absl::InternalError("tfwire: XLA has refused the collectives' handler");
}

}  // namespace tfwire
