#pragma once

namespace tfwire {

// A protocol of ours is this and then the name of a transport, or `kAnyTransport`.
inline constexpr char kProtocolPrefix[] = "grpc+";
inline constexpr char kAnyTransport[] = "wire";

}  // namespace tfwire
