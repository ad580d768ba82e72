#pragma once

#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/tensor.h"
#include "tfwire.h"

namespace tfwire {

// Pool memory under a tensor. It counts as owned, so the next op may overwrite it in place.
class PoolBuffer final : public tensorflow::TensorBuffer {
 public:
  // Takes over `buffer`, which owns `data`.
  static tensorflow::core::RefCountPtr<TensorBuffer> Adopt(tfwire_buffer* buffer, void* data,
                                                           size_t size) {
    return tensorflow::core::RefCountPtr<TensorBuffer>(new PoolBuffer(buffer, data, size));
  }

  size_t size() const override { return size_; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tensorflow::AllocationDescription* description) const override {
    description->set_requested_bytes(size_);
    description->set_allocator_name("tfwire");
  }

 private:
  PoolBuffer(tfwire_buffer* buffer, void* data, size_t size)
      : TensorBuffer(data), size_(size), buffer_(buffer) {}
  ~PoolBuffer() override { tfwire_buffer_free(buffer_); }

  const size_t size_;
  tfwire_buffer* const buffer_;
};

}  // namespace tfwire
