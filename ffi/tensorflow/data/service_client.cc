// A trainer's end of data_transfer_protocol="wire".

#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "data/reader.h"
#include "data/service.h"
#include "message.h"
#include "status.h"
#include "tensorflow/core/framework/dataset.pb.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"
#include "tensorflow/core/platform/protobuf.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire::data {
namespace {

using tensorflow::data::CompressedElement;
using tensorflow::data::DataTransferClient;
using tensorflow::data::GetElementRequest;
using tensorflow::data::GetElementResult;
using tensorflow::protobuf::Message;

absl::Status Open(Incoming response, GetElementResult* result) {
  ResponseHeader header;
  if (response.header.size() != sizeof header) return Malformed("element");
  std::memcpy(&header, response.header.data(), sizeof header);
  *result = {{}, header.element_index, header.end_of_sequence != 0, header.skip != 0};
  if (!header.is_compressed) {
    TF_ASSIGN_OR_RETURN(result->components, std::move(response).OpenTensors());
    return {};
  }
  CompressedElement compressed;
  if (response.tensors.size() != 2 || !compressed.ParseFromString(response.tensors[0].bytes())) {
    return Malformed("element");
  }
  compressed.set_data(response.tensors[1].bytes());
  result->components.emplace_back(tensorflow::DT_VARIANT, tensorflow::TensorShape{})
      .scalar<tensorflow::Variant>()() = std::move(compressed);
  return {};
}

struct PendingElement {
  static void Take(void* self, const tfwire_received* response) {
    auto* pending = static_cast<PendingElement*>(self);
    tfwire_result head = response->head;
    pending->is_lost = head.status == TFWIRE_NO_ROUTE;
    if (pending->is_lost) head.status = TFWIRE_UNAVAILABLE;
    pending->status = PeerStatus(head, "");
    if (pending->status.ok()) pending->status = Open(Incoming(*response), pending->result);
  }

  GetElementResult* result;
  absl::Status status = {};
  bool is_lost = false;
};

class TransferClient final : public DataTransferClient {
 public:
  explicit TransferClient(Config config) : protocol_(config.protocol), config_(std::move(config)) {}

  absl::StatusOr<std::string> GetCompatibilityInfo() const override { return ""; }

  absl::Status CheckCompatibility(const std::string& information) const override {
    const std::pair<std::string, std::string> lines =
        absl::StrSplit(information, absl::MaxSplits('\n', 1));
    if (lines.second.empty()) {
      return absl::FailedPreconditionError(
          "tfwire: it is switched off at the worker, or cannot listen");
    }
    tfwire_client* client = nullptr;
    if (tfwire_client_connect(lines.second.c_str(), &client) != TFWIRE_OK) {
      return absl::FailedPreconditionError(absl::StrCat("tfwire: ", tfwire_last_error()));
    }
    worker_ = lines.first;
    client_.reset(client);
    return {};
  }

  absl::Status GetElement(const GetElementRequest& request, GetElementResult& result) override {
    if (DataTransferClient* grpc = Grpc()) return grpc->GetElement(request, result);
    const std::string serialized = reinterpret_cast<const Message&>(request).SerializeAsString();
    PendingElement response{&result};
    TF_RETURN_IF_ERROR(CallStatus(tfwire_client_call(client_.get(), "GetElement", Lend(serialized),
                                                     PendingElement::Take, &response)));
    if (response.is_lost && !worker_.empty()) TF_RETURN_IF_ERROR(FallBack(response.status));
    return response.status;
  }

  void TryCancel() override {
    std::lock_guard lock(mutex_);
    is_cancelled_ = true;
    tfwire_client_cancel(client_.get());
    if (grpc_ != nullptr) grpc_->TryCancel();
  }

 private:
  DataTransferClient* Grpc() {
    std::lock_guard lock(mutex_);
    return grpc_.get();
  }

  // A worker that restarts resumes its tasks, and the dispatcher does not tell them its new ticket.
  absl::Status FallBack(const absl::Status& cause) {
    std::lock_guard lock(mutex_);
    if (is_cancelled_ || grpc_ != nullptr) return {};
    LOG(WARNING) << cause.message() << "; the rest of its task goes over gRPC";
    return Build("grpc", {protocol_, worker_, config_.accelerator, config_.allocator}, &grpc_);
  }

  const std::string protocol_;
  const Config config_;
  // Both are set once, by the only call that is given the ticket.
  mutable Owned<tfwire_client, tfwire_client_free> client_;
  mutable std::string worker_;
  std::mutex mutex_;
  bool is_cancelled_ = false;
  std::unique_ptr<DataTransferClient> grpc_;
};

[[maybe_unused]] const bool has_transfer_client = [] {
  if (!IsTestedTensorFlow()) return false;
  DataTransferClient::Register(kTransferProtocol, [](auto config, auto* out) {
    *out = std::make_unique<TransferClient>(std::move(config));
    return absl::OkStatus();
  });
  return true;
}();

}  // namespace
}  // namespace tfwire::data
