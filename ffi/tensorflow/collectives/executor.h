// TensorFlow's own collective ops, as MultiWorkerMirroredStrategy uses them.
#pragma once

#include <memory>

#include "collectives/rosters.h"
#include "tensorflow/core/common_runtime/device_mgr.h"
#include "tensorflow/core/distributed_runtime/worker_cache.h"
#include "tensorflow/core/framework/collective.h"
#include "tensorflow/core/protobuf/config.pb.h"
#include "tfwire.h"

namespace tfwire {

// Runs them with tfwire's algorithms where it can, and otherwise with TensorFlow's over `endpoint`,
// which may be null.
std::unique_ptr<tensorflow::CollectiveExecutorMgrInterface> NewCollectiveMgr(
    const tensorflow::ConfigProto& config, const tensorflow::DeviceMgr* devices,
    tensorflow::WorkerCacheInterface* workers, const tfwire_endpoint* endpoint);

// Null unless `manager` is from `NewCollectiveMgr`.
std::shared_ptr<Rosters> RostersOf(tensorflow::CollectiveExecutorMgrInterface* manager);

}  // namespace tfwire
