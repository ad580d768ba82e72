#pragma once

#include <memory>
#include <string>

#include "tensorflow/core/distributed_runtime/worker_cache.h"
#include "tensorflow/core/distributed_runtime/worker_env.h"
#include "tensorflow/core/framework/collective.h"
#include "tensorflow/core/protobuf/config.pb.h"
#include "tfwire.h"

namespace tfwire {

// TensorFlow's own collectives, which get their peers' buffers through `endpoint`.
std::unique_ptr<tensorflow::CollectiveExecutorMgrInterface> NewCollectiveMgr(
    const tensorflow::ConfigProto& config, const tensorflow::DeviceMgr* devices,
    tensorflow::WorkerCacheInterface* workers, const tfwire_endpoint* endpoint);

}  // namespace tfwire
