// Lets a Session take the targets that cluster resolvers make, such as grpc+wire://host:port.
// A client speaks plain gRPC to its master under any protocol. Loading this file registers it.

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "protocol.h"
#include "tensorflow/core/common_runtime/session_factory.h"
#include "tensorflow/core/public/session.h"
#include "tensorflow/core/public/session_options.h"

namespace tfwire {
namespace {

using tensorflow::SessionOptions;

SessionOptions OverGrpc(SessionOptions options) {
  options.target.replace(0, options.target.find("://"), "grpc");
  return options;
}

class SessionFactory final : public tensorflow::SessionFactory {
 public:
  bool AcceptsOptions(const SessionOptions& options) override {
    return absl::StartsWith(options.target, kProtocolPrefix) &&
           absl::StrContains(options.target, "://");
  }

  absl::Status NewSession(const SessionOptions& options, tensorflow::Session** out) override {
    return tensorflow::NewSession(OverGrpc(options), out);
  }

  absl::Status Reset(const SessionOptions& options,
                     const std::vector<std::string>& containers) override {
    return tensorflow::Reset(OverGrpc(options), containers);
  }
};

[[maybe_unused]] const bool kSessionIsRegistered =
    (tensorflow::SessionFactory::Register("TFWIRE_SESSION", new SessionFactory), true);

}  // namespace
}  // namespace tfwire
