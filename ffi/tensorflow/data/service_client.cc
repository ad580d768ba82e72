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
#include "status.h"
#include "tensor_codec.h"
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

// An answer, as it is passed piece by piece.
struct Arriving {
  static void Take(void* self, const tfwire_result* piece) {
    auto* arriving = static_cast<Arriving*>(self);
    arriving->status.Update(arriving->Add(*piece));
  }

  absl::Status Add(const tfwire_result& piece) {
    is_lost = piece.status == TFWIRE_NO_ROUTE;
    if (piece.status != TFWIRE_OK) {
      return {is_lost ? absl::StatusCode::kUnavailable : absl::StatusCode(piece.status),
              absl::StrCat("tfwire: ", View(piece.message))};
    }
    if (pieces++ > 0 && !note.is_compressed) {
      TF_ASSIGN_OR_RETURN(components.emplace_back(), Parcel(piece).Open());
      return {};
    }
    const Owned<tfwire_buffer, tfwire_buffer_free> buffer(piece.buffer);
    const absl::string_view bytes = View({piece.data, piece.len});
    if (pieces == 1 && piece.meta.len == sizeof note) {
      std::memcpy(&note, piece.meta.data, sizeof note);
    } else if (pieces == 3) {
      compressed.set_data(bytes);
      components.emplace_back(tensorflow::DT_VARIANT, tensorflow::TensorShape{})
          .scalar<tensorflow::Variant>()() = std::move(compressed);
    } else if (pieces != 2 || !compressed.ParseFromString(bytes)) {
      return absl::DataLossError("tfwire: a tf.data worker sent a malformed element");
    }
    return {};
  }

  absl::Status status;
  bool is_lost = false;
  int pieces = 0;
  Note note{};
  CompressedElement compressed;
  Tensors components;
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
    const std::string question = reinterpret_cast<const Message&>(request).SerializeAsString();
    Arriving answer;
    TF_RETURN_IF_ERROR(
        CallStatus(tfwire_client_call(client_.get(), Lend(question), Arriving::Take, &answer)));
    if (answer.is_lost && !worker_.empty()) TF_RETURN_IF_ERROR(FallBack(answer.status));
    TF_RETURN_IF_ERROR(answer.status);
    result = {std::move(answer.components), answer.note.element_index,
              answer.note.end_of_sequence != 0, answer.note.skip != 0};
    return {};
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
  if (!IsDataTransferKnown()) return false;
  DataTransferClient::Register(kTransferProtocol, [](auto config, auto* out) {
    *out = std::make_unique<TransferClient>(std::move(config));
    return absl::OkStatus();
  });
  return true;
}();

}  // namespace
}  // namespace tfwire::data
