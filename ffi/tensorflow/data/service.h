// data_transfer_protocol="wire", for the tf.data service: what its server and its client share.
//
// A server's information is its worker's gRPC address, if that is fixed, a newline, and its ticket.
#pragma once

#include <cstdint>

#include "data/data_transfer.h"
#include "versions.h"

namespace tfwire::data {

inline constexpr char kTransferProtocol[] = "wire";

// What a response says beside its tensors.
struct ResponseHeader {
  int64_t element_index;
  int16_t end_of_sequence;
  int16_t skip;
  // Then the two tensors are a CompressedElement without its bytes, and those. As a variant they
  // would be copied three times on each side.
  int32_t is_compressed;
};

}  // namespace tfwire::data
