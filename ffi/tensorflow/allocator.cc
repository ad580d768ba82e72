// Under TFWIRE_ALLOCATOR, TensorFlow's large tensors are in pool memory. Loading this file
// registers it.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "tensorflow/core/framework/allocator.h"
#include "tensorflow/core/framework/allocator_registry.h"
#include "tfwire.h"
#include "versions.h"

namespace tfwire {
namespace {

using tsl::AllocatorFactoryRegistry;

// Past TensorFlow's own, which are 100 and 200.
constexpr int kAllocatorPriority = 1000;

class PoolAllocator final : public tsl::Allocator {
 public:
  std::string Name() override { return "tfwire"; }
  tsl::AllocatorMemoryType GetMemoryType() const override {
    return tsl::AllocatorMemoryType::kHostPageable;
  }

  void* AllocateRaw(size_t alignment, size_t bytes) override {
    void* data = nullptr;
    if (alignment <= 4096) tfwire_allocate(bytes, &data);
    if (data == nullptr && posix_memalign(&data, std::max(alignment, sizeof data), bytes) != 0) {
      return nullptr;
    }
    return data;
  }

  void DeallocateRaw(void* data) override {
    if (!tfwire_deallocate(data)) std::free(data);
  }
};

class PoolAllocatorFactory final : public tsl::AllocatorFactory {
 public:
  tsl::Allocator* CreateAllocator() override { return new PoolAllocator; }
  tsl::SubAllocator* CreateSubAllocator(int) override { return new Blocks; }

 private:
  struct Blocks final : tsl::SubAllocator {
    Blocks() : SubAllocator({}, {}) {}
    void* Alloc(size_t alignment, size_t bytes, size_t* received) override {
      *received = bytes;
      return allocator.AllocateRaw(alignment, bytes);
    }
    void Free(void* data, size_t) override { allocator.DeallocateRaw(data); }
    bool SupportsCoalescing() const override { return false; }

    PoolAllocator allocator;
  };
};

// Registering after the first allocation aborts the process, and only a private member says whether
// there has been one. An explicit instantiation may name it.
template <auto first_allocation_made>
struct RegistryAccess {
  friend bool HasAllocated(const AllocatorFactoryRegistry& registry) {
    return registry.*first_allocation_made;
  }
};
template struct RegistryAccess<&AllocatorFactoryRegistry::first_alloc_made_>;
bool HasAllocated(const AllocatorFactoryRegistry& registry);

[[maybe_unused]] const bool kAllocatorIsRegistered = [] {
  bool is_wanted = false;
  tfwire_wants_to_allocate(&is_wanted);
  if (!is_wanted) return false;
  AllocatorFactoryRegistry* registry = AllocatorFactoryRegistry::singleton();
  const char* problem = !IsTestedTensorFlow()     ? "it is not tested on this version of TensorFlow"
                        : HasAllocated(*registry) ? "call tfwire.register() before the first op"
                                                  : nullptr;
  if (problem != nullptr) {
    std::fprintf(stderr, "tfwire WARN: TFWIRE_ALLOCATOR has no effect: %s\n", problem);
    return false;
  }
  registry->Register(__FILE__, __LINE__, "tfwire", kAllocatorPriority, new PoolAllocatorFactory);
  return true;
}();

}  // namespace
}  // namespace tfwire
