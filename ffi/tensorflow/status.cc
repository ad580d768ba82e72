#include "status.h"

#include <string>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "counted.h"

namespace tfwire {

absl::Status CallStatus(tfwire_status code) {
  if (code == TFWIRE_OK) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(code), absl::StrCat("tfwire: ", tfwire_last_error())};
}

absl::Status FetchStatus(const tfwire_result& result, absl::string_view task) {
  // ParameterServerStrategy tells a lost server from a lost worker by these very words.
  absl::Status status(
      static_cast<absl::StatusCode>(result.status),
      absl::StrCat("tfwire: ", View(result.message),
                   "\nIn place of GRPC error information from remote target ", task));
  absl::string_view payloads = View(result.details);
  while (const auto url = TakeCounted(&payloads)) {
    status.SetPayload(*url, absl::Cord(TakeCounted(&payloads).value_or("")));
  }
  return status;
}

void Fail(tfwire_request* request, const absl::Status& status) {
  // One of them marks an error as derived, so that the step reports the first cause instead.
  std::string payloads;
  status.ForEachPayload([&](absl::string_view url, const absl::Cord& payload) {
    PutCounted(&payloads, url);
    PutCounted(&payloads, std::string(payload));
  });
  tfwire_request_fail(request, status.raw_code(), Lend(status.message()), Lend(payloads));
}

}  // namespace tfwire
