// Tensors on a device, whose memory is never read or written as the host's.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/tensor.h"

namespace tfwire {

// Where a tensor lives.
struct Place {
  tensorflow::Device* device;
  // Null for the device's default.
  tensorflow::DeviceContext* context;
  tensorflow::AllocatorAttributes attributes;

  bool is_host() const {
    return attributes.on_host() || device->device_type() == tensorflow::DEVICE_CPU;
  }
};

using TensorCallback = std::function<void(absl::StatusOr<tensorflow::Tensor>)>;

// Gives `tensor`, which is at `place`, in host memory.
void ToHost(const Place& place, const tensorflow::Tensor& tensor, TensorCallback done);

// Gives the host tensor `tensor` at `place`. It may block.
void FromHost(const Place& place, const tensorflow::Tensor& tensor, TensorCallback done);

// Copies the plain host tensor `from` into `to`, which is on a device and has the same size.
void CopyFromHost(const Place& place, const tensorflow::Tensor& from, const tensorflow::Tensor& to,
                  TensorCallback done);

}  // namespace tfwire
