#pragma once

#include <memory>

namespace tfwire {

// A handle of the C ABI, with the function that frees it.
template <typename Handle, void (*free)(Handle*)>
struct Freer {
  void operator()(Handle* handle) const { free(handle); }
};

template <typename Handle, void (*free)(Handle*)>
using Owned = std::unique_ptr<Handle, Freer<Handle, free>>;

}  // namespace tfwire
