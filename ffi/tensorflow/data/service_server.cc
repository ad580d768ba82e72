// A tf.data worker's end of data_transfer_protocol="wire".

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "data/reader.h"
#include "data/service.h"
#include "message.h"
#include "offload.h"
#include "status.h"
#include "tensorflow/core/framework/dataset.pb.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"
#include "tensorflow/core/platform/protobuf.h"
#include "tensorflow/core/platform/statusor.h"

namespace tfwire::data {
namespace {

using tensorflow::data::CompressedElement;
using tensorflow::data::DataTransferServer;
using tensorflow::data::GetElementRequest;
using tensorflow::data::GetElementResult;
using tensorflow::protobuf::Message;

CompressedElement* Compressed(Tensors& components) {
  if (components.size() != 1 || components[0].dtype() != tensorflow::DT_VARIANT ||
      components[0].dims() != 0) {
    return nullptr;
  }
  return components[0].scalar<tensorflow::Variant>()().get<CompressedElement>();
}

absl::StatusOr<Outgoing> Describe(GetElementResult result) {
  CompressedElement* compressed = Compressed(result.components);
  const ResponseHeader header{result.element_index, result.end_of_sequence, result.skip,
                              compressed != nullptr};
  Outgoing response{std::string(View({&header, sizeof header})), {}};
  if (compressed == nullptr) {
    for (const auto& component : result.components) TF_RETURN_IF_ERROR(response.Add(component));
    return response;
  }
  CompressedElement rest;
  *rest.mutable_component_metadata() = compressed->component_metadata();
  rest.set_version(compressed->version());
  response.tensors.resize(2);
  response.tensors[0].copy = rest.SerializeAsString();
  // A cache that trainers share may hold the element too.
  const bool is_ours = result.components[0].RefCountIsOne();
  response.tensors[1].copy = is_ours ? std::move(*compressed->mutable_data()) : compressed->data();
  return response;
}

// The worker, for as long as it takes calls.
class Worker {
 public:
  explicit Worker(DataTransferServer::GetElement get) : get_(std::move(get)) {}

  // It blocks until there is an element.
  absl::StatusOr<Outgoing> Next(absl::string_view serialized) {
    GetElementResult result;
    TF_RETURN_IF_ERROR(Get(serialized, &result));
    return Describe(std::move(result));
  }

  void Stop() { has_stopped_ = true; }

 private:
  absl::Status Get(absl::string_view serialized, GetElementResult* result) {
    namespace protobuf = tensorflow::protobuf;
    static const auto* const type =
        protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName(
            "tensorflow.data.GetElementRequest");
    if (type == nullptr) return absl::InternalError("TensorFlow has no GetElementRequest");
    const std::unique_ptr<Message> request(
        protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
    if (!request->ParseFromString(serialized)) return absl::DataLossError("a request is malformed");
    if (has_stopped_) return absl::CancelledError("the worker has stopped");
    absl::Status status = get_(reinterpret_cast<GetElementRequest*>(request.get()), result);
    // TensorFlow deletes a worker before its transfer server, and gives no other notice.
    if (absl::IsCancelled(status) && absl::StrContains(status.message(), "shutting down")) Stop();
    return status;
  }

  const DataTransferServer::GetElement get_;
  std::atomic<bool> has_stopped_{false};
};

// The port is 0 unless it is a number.
std::pair<std::string, uint16_t> HostAndPort(absl::string_view address) {
  const size_t colon = std::min(address.rfind(':'), address.size());
  uint32_t port = 0;
  const bool is_number =
      colon < address.size() && absl::SimpleAtoi(address.substr(colon + 1), &port);
  return {std::string(address.substr(0, colon)), is_number ? port : 0};
}

class TransferServer final : public DataTransferServer {
 public:
  explicit TransferServer(GetElement get) : worker_(std::make_shared<Worker>(std::move(get))) {}
  ~TransferServer() override { worker_->Stop(); }

  absl::Status Start(const tensorflow::data::experimental::WorkerConfig& config) override {
    auto [host, port] = HostAndPort(config.data_transfer_address());
    // TensorFlow's default is localhost even for a worker that others reach by name.
    if (host.empty() || host == "localhost") host = HostAndPort(config.worker_address()).first;
    if (host.empty()) host = "localhost";
    const std::string worker =
        absl::StrReplaceAll(config.worker_address(), {{"%port%", absl::StrCat(config.port())}});

    tfwire_service* service = nullptr;
    const tfwire_status opened =
        tfwire_service_open(absl::StrCat("the tf.data worker on ", host).c_str(), host.c_str(),
                            port, Ask, this, &service);
    // With no ticket, clients fall back on gRPC.
    if (opened == TFWIRE_NO_ROUTE) return {};
    TF_RETURN_IF_ERROR(CallStatus(opened));
    service_.reset(service);
    const char* ticket = nullptr;
    TF_RETURN_IF_ERROR(CallStatus(tfwire_service_ticket(service, &ticket, &port_)));
    // A worker with no port of its own does not come back as the same worker.
    information_ = absl::StrCat(HostAndPort(worker).second == 0 ? "" : worker, "\n", ticket);
    return {};
  }

  int Port() const override { return port_; }
  absl::StatusOr<std::string> GetCompatibilityInfo() const override { return information_; }
  bool FallBackToGrpcAtClientCreationTime() const override { return true; }
  // That would take an error of the dataset for one of ours, and go on without the element.
  bool FallBackToGrpcAtGetElementTime() const override { return false; }

 private:
  static void Ask(void* server, tfwire_call* call, tfwire_bytes, uint64_t,
                  const tfwire_received* request) {
    Offload([worker = static_cast<TransferServer*>(server)->worker_, call,
             header = Incoming(*request).header] { Respond(call, worker->Next(header)); });
  }

  const std::shared_ptr<Worker> worker_;
  Owned<tfwire_service, tfwire_service_free> service_;
  uint16_t port_ = 0;
  std::string information_;
};

[[maybe_unused]] const bool has_transfer_server = [] {
  if (!IsTestedTensorFlow()) return false;
  DataTransferServer::Register(kTransferProtocol, [](auto get, auto* out) {
    *out = std::make_shared<TransferServer>(std::move(get));
    return absl::OkStatus();
  });
  return true;
}();

}  // namespace
}  // namespace tfwire::data
