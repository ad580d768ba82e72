// What rests on TensorFlow's private layouts is used only with versions on which the tests have
// run.
#pragma once

#include "absl/strings/match.h"

extern "C" const char* TF_Version();

namespace tfwire {

inline bool IsTestedTensorFlow() {
  return absl::StartsWith(TF_Version(), "2.21.") || absl::StartsWith(TF_Version(), "2.22.");
}

}  // namespace tfwire
