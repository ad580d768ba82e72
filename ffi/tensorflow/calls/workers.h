#pragma once

#include <memory>

#include "tensorflow/core/distributed_runtime/worker_cache.h"
#include "tensorflow/core/protobuf/cluster.pb.h"
#include "tfwire.h"

namespace tfwire {

// Workers that take the calls of every step over tfwire, and leave the rest to those of `grpc`.
// This task's `own` worker is called directly, as ever.
std::unique_ptr<tensorflow::WorkerCacheInterface> NewWorkers(
    std::unique_ptr<tensorflow::WorkerCacheInterface> grpc, const tfwire_endpoint* endpoint,
    const tensorflow::ClusterDef& cluster, const tensorflow::WorkerInterface* own);

}  // namespace tfwire
