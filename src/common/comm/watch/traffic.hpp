// Derives from a batch's plans how much it sends, since kernels count nothing.
#pragma once

#include "comm/batch.hpp"

namespace tutti::comm {

// Adds to the rank's recorder. A collective's bytes are right to within the rounding of its chunks.
void record_traffic(const Batch& batch);

}  // namespace tutti::comm
