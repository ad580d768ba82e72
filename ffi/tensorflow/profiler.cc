// Shows tfwire's transfers in TensorFlow's profiler. Loading this file registers it.

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "status.h"
#include "xla/tsl/profiler/backends/cpu/traceme_recorder.h"
#include "xla/tsl/profiler/utils/time_utils.h"

namespace tfwire {
namespace {

// These characters delimit an event's fields.
std::string TraceField(tfwire_bytes text) {
  return absl::StrReplaceAll(View(text), {{"#", "_"}, {",", ";"}, {"=", ":"}});
}

void Trace(void*, const tfwire_transfer* transfer) {
  if (!tsl::profiler::TraceMeRecorder::Active()) return;
  const int64_t now = tsl::profiler::GetCurrentTimeNanos();
  tsl::profiler::TraceMeRecorder::Record(
      {absl::StrCat(transfer->is_call ? "tfwire call#method=" : "tfwire fetch#key=",
                    TraceField(transfer->name), ",peer=", TraceField(transfer->peer),
                    ",bytes=", transfer->bytes, ",transport=", View(transfer->transport), "#"),
       now - static_cast<int64_t>(transfer->nanoseconds), now});
}

[[maybe_unused]] const tfwire_status kProfilerIsRegistered = tfwire_observe(Trace, nullptr);

}  // namespace
}  // namespace tfwire
