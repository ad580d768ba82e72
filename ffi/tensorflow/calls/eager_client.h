#pragma once

#include <functional>
#include <memory>
#include <string>

#include "calls/route.h"
#include "tensorflow/core/distributed_runtime/eager/eager_client.h"

namespace tfwire {

// Clients that make the calls of every step over tfwire, and leave the rest to those of `grpc`.
std::unique_ptr<tensorflow::eager::EagerClientCache> NewEagerClients(
    std::unique_ptr<tensorflow::eager::EagerClientCache> grpc,
    std::function<std::shared_ptr<Route>(const std::string& task)> route_to);

}  // namespace tfwire
