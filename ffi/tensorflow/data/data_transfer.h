// The tf.data service's hook for other protocols. The wheel exports it, but ships no header for it.
//
// Nothing checks these layouts when building, so they are used only with the versions
// of versions.h.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "tensorflow/core/framework/device_base.h"
#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/protobuf/service_config.pb.h"

namespace tensorflow::data {

// A protocol buffer.
class GetElementRequest;

struct GetElementResult {
  std::vector<Tensor> components;
  int64_t element_index = 0;
  bool end_of_sequence = false;
  bool skip = false;
};

class DataTransferClient {
 public:
  struct Config {
    // Of the service's own calls, such as "grpc".
    absl::string_view protocol;
    std::string address;
    const DeviceBase::AcceleratorDeviceInfo* accelerator;
    Allocator* allocator;
  };
  using Factory = std::function<absl::Status(Config, std::unique_ptr<DataTransferClient>*)>;

  static void Register(std::string name, Factory factory);
  static absl::Status Build(std::string name, Config config,
                            std::unique_ptr<DataTransferClient>* out);

  virtual ~DataTransferClient() = default;
  virtual absl::Status GetElement(const GetElementRequest& request, GetElementResult& result) = 0;
  virtual void TryCancel() = 0;
  virtual absl::StatusOr<std::string> GetCompatibilityInfo() const = 0;
  // Is given the server's information, once, before any element is asked for.
  virtual absl::Status CheckCompatibility(const std::string& information) const = 0;

 protected:
  Env* const env_ = Env::Default();
};

class DataTransferServer {
 public:
  using GetElement = std::function<absl::Status(const GetElementRequest*, GetElementResult*)>;
  using Factory = std::function<absl::Status(GetElement, std::shared_ptr<DataTransferServer>*)>;

  static void Register(std::string name, Factory factory);

  virtual ~DataTransferServer() = default;
  virtual absl::Status Start(const experimental::WorkerConfig& config) = 0;
  virtual int Port() const = 0;
  // It reaches the clients through the dispatcher.
  virtual absl::StatusOr<std::string> GetCompatibilityInfo() const = 0;
  virtual bool FallBackToGrpcAtClientCreationTime() const = 0;
  virtual bool FallBackToGrpcAtGetElementTime() const = 0;
};

}  // namespace tensorflow::data
