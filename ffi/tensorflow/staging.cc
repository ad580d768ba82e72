#include "staging.h"

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "offload.h"
#include "tensor_codec.h"
#include "tensorflow/core/common_runtime/copy_tensor.h"
#include "tensorflow/core/framework/tensor.pb.h"

namespace tfwire {
namespace {

using tensorflow::Tensor;

// Runs `start` with the place's context and two tensors that last until the copy has ended.
template <typename Start>
void Copy(const Place& place, const Tensor& from, const Tensor& to, TensorCallback done,
          Start start) {
  const auto* accelerator = place.device->tensorflow_accelerator_device_info();
  tensorflow::DeviceContext* context = place.context;
  if (context == nullptr && accelerator != nullptr) context = accelerator->default_context;
  if (context == nullptr) {
    return done(absl::InternalError(
        absl::StrCat("tfwire: ", place.device->name(), " has no context to copy a tensor with")));
  }
  if (!to.IsInitialized()) {
    return done(absl::ResourceExhaustedError(absl::StrCat(
        "tfwire: no memory to stage ", from.TotalBytes(), " bytes for ", place.device->name())));
  }
  auto tensors = std::make_shared<std::pair<Tensor, Tensor>>(from, to);
  start(context, &tensors->first, &tensors->second, [tensors, done](const absl::Status& status) {
    // The device calls this on a thread that must not be held up either.
    Offload(
        [tensors, done, status] { status.ok() ? done(std::move(tensors->second)) : done(status); });
  });
}

}  // namespace

void ToHost(const Place& place, const Tensor& tensor, TensorCallback done) {
  if (place.is_host()) return done(tensor);
  if (tensor.NumElements() == 0) return done(Tensor(tensor.dtype(), tensor.shape()));
  if (place.context != nullptr) place.context->Ref();
  Offload([place, tensor, done = std::move(done)] {
    tensorflow::core::ScopedUnref unref(place.context);
    tensorflow::AllocatorAttributes pinned;
    pinned.set_on_host(true);
    pinned.set_gpu_compatible(true);
    tensorflow::Allocator* allocator = place.device->GetAllocator(pinned);
    Copy(place, tensor, Tensor(allocator, tensor.dtype(), tensor.shape()), done,
         [&](auto* context, Tensor* from, Tensor* to, auto copied) {
           // Unlike the context's own call, this also reaches the tensors inside a variant.
           tensorflow::CopyDeviceToHost(from, allocator, allocator, "tfwire", place.device, to,
                                        context, std::move(copied));
         });
  });
}

void FromHost(const Place& place, const Tensor& tensor, TensorCallback done) {
  if (place.is_host()) return done(tensor);
  if (IsPlain(tensor.dtype())) {
    Tensor copy(place.device->GetAllocator(place.attributes), tensor.dtype(), tensor.shape());
    return CopyFromHost(place, tensor, copy, std::move(done));
  }
  tensorflow::TensorProto proto;
  tensor.AsProtoTensorContent(&proto);
  Tensor copy;
  const absl::Status status = place.device->MakeTensorFromProto(proto, place.attributes, &copy);
  status.ok() ? done(std::move(copy)) : done(status);
}

void CopyFromHost(const Place& place, const Tensor& from, const Tensor& to, TensorCallback done) {
  if (to.NumElements() == 0) return done(to);
  Copy(place, from, to, std::move(done), [&](auto* context, Tensor* from, Tensor* to, auto copied) {
    context->CopyCPUTensorToDevice(from, place.device, to, std::move(copied));
  });
}

}  // namespace tfwire
