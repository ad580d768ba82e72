// What one shim asks another for. Keys are text, because errors quote them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

namespace tfwire {

// A RecvBuf call for this key gets the endpoint's ticket, in `transport_options`. No gRPC service
// can be added to the stock wheel, and a stock worker answers this with a harmless error.
inline constexpr char kTicketKey[] = "tfwire/ticket";

inline constexpr char kTensorKind[] = "step";
inline constexpr char kBufferKind[] = "collective";
inline constexpr char kRosterKind[] = "roster";
inline constexpr char kCallsKind[] = "calls";
inline constexpr char kTakesEagerCalls[] = "eager";

// "step STEP RENDEZVOUS_KEY"
inline std::string TensorKey(int64_t step_id, absl::string_view rendezvous_key) {
  return absl::StrCat(kTensorKind, " ", step_id, " ", rendezvous_key);
}

// "collective STEP INCARNATION DEVICE BUFFER_KEY"
inline std::string BufferKey(int64_t step_id, uint64_t incarnation, absl::string_view device,
                             absl::string_view buffer_key) {
  return absl::StrCat(kBufferKind, " ", step_id, " ", incarnation, " ", device, " ", buffer_key);
}

// "calls 0". The answer has no bytes, and `kTakesEagerCalls` as its description if that is so.
inline std::string CallsKey() { return absl::StrCat(kCallsKind, " 0"); }

// "roster INCARNATION TASK QUESTION", with the task that asks.
inline std::string RosterKey(uint64_t incarnation, absl::string_view task,
                             absl::string_view payload) {
  return absl::StrCat(kRosterKind, " ", static_cast<int64_t>(incarnation), " ", task, " ", payload);
}

}  // namespace tfwire
