#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace tfwire {

// Inlining a branch puts "/_12/" into its nodes' names, which depends on the rest of a rank's
// graph.
inline std::string WithoutSerialNumbers(const std::string& node) {
  std::vector<absl::string_view> parts = absl::StrSplit(node, '/');
  const auto is_serial = [](absl::string_view part) {
    return absl::ConsumePrefix(&part, "_") && absl::c_all_of(part, absl::ascii_isdigit);
  };
  parts.erase(std::remove_if(parts.begin(), parts.end(), is_serial), parts.end());
  return absl::StrJoin(parts, "/");
}

}  // namespace tfwire
