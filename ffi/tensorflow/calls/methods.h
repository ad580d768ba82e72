// The calls that one shim makes to another. Each has the request and the response of its namesake.
#pragma once

namespace tfwire {

inline constexpr char kRunGraph[] = "RunGraph";
inline constexpr char kCleanupGraph[] = "CleanupGraph";
inline constexpr char kCompleteInstance[] = "CompleteInstance";
inline constexpr char kEnqueue[] = "Enqueue";
inline constexpr char kRunComponentFunction[] = "RunComponentFunction";

}  // namespace tfwire
