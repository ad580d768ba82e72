// Shows tfwire's transfers and collectives in TensorFlow's profiler. Loading this file registers
// it.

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

void TraceCollective(void*, const tfwire_span* span) {
  if (!tsl::profiler::TraceMeRecorder::Active()) return;
  const int64_t now = tsl::profiler::GetCurrentTimeNanos();
  tsl::profiler::TraceMeRecorder::Record(
      {absl::StrCat("tfwire ", View(span->operation), "#tensor=", TraceField(span->name),
                    ",bytes=", span->bytes, ",waited_us=", span->waited_nanoseconds / 1000,
                    ",last_rank=", TraceField(span->last_rank), "#"),
       now - static_cast<int64_t>(span->nanoseconds), now});
}

[[maybe_unused]] const tfwire_status kProfilerIsRegistered = tfwire_observe(Trace, nullptr);
[[maybe_unused]] const tfwire_status kCollectivesAreTraced =
    tfwire_observe_collectives(TraceCollective, nullptr);

}  // namespace
}  // namespace tfwire
