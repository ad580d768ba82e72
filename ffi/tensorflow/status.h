// Errors and bytes, between TensorFlow's types and the C ABI's.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "tfwire.h"

namespace tfwire {

inline tfwire_bytes Lend(absl::string_view bytes) { return {bytes.data(), bytes.size()}; }

inline absl::string_view View(tfwire_bytes bytes) {
  return {static_cast<const char*>(bytes.data), bytes.len};
}

// The status of the call into libtfwire that has just returned `code` on this thread.
absl::Status CallStatus(tfwire_status code);

// The status of a failed fetch from `task`, with the payloads that the peer gave it.
absl::Status FetchStatus(const tfwire_result& result, absl::string_view task);

// Passes `status` on to the peer that made `request`.
void Fail(tfwire_request* request, const absl::Status& status);

// Counts a tensor that gRPC has carried.
inline void CountGrpcSent(size_t bytes) { tfwire_count("grpc", true, bytes); }
inline void CountGrpcReceived(size_t bytes) { tfwire_count("grpc", false, bytes); }

}  // namespace tfwire
