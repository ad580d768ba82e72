// The custom call by which code that XLA has compiled runs one of tfwire's nodes.
//
// Its one attribute is the serialized NodeDef. Its operands are the node's inputs and its results
// the node's outputs, each followed by an int32 token, by which calls are chained.
#pragma once

#include "absl/status/status.h"

namespace tfwire {

inline constexpr char kXlaTarget[] = "tfwire_node";

// For the CPU and for CUDA. Only the first call does anything.
absl::Status RegisterXlaHandlers();

}  // namespace tfwire
