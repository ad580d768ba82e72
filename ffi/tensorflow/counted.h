// Lists of strings as bytes: each is a varint length and then its own bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "tensorflow/core/platform/coding.h"

namespace tfwire {

inline void PutCounted(std::string* list, absl::string_view bytes) {
  tensorflow::core::PutVarint64(list, bytes.size());
  list->append(bytes);
}

// Takes the first string off `list`, if a whole one is there.
inline std::optional<absl::string_view> TakeCounted(absl::string_view* list) {
  uint64_t size = 0;
  if (!tensorflow::core::GetVarint64(list, &size) || size > list->size()) return std::nullopt;
  const absl::string_view bytes = list->substr(0, size);
  list->remove_prefix(size);
  return bytes;
}

}  // namespace tfwire
