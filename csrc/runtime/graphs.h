// Which weights the process's CUDA graphs read. A graph replays the addresses that it captured, so a layer asks before
// it replaces its tensors.
#pragma once

#include <cstdint>

#include "runtime/driver.h"

namespace tgemm {

// If the stream is capturing, its graph holds this weight until the graph and its instances are destroyed.
void note_captured_weight(CUstream stream, uintptr_t address);

// Whether a live graph holds a weight that starts in [first, end).
bool graph_holds_weight(uintptr_t first, uintptr_t end);

}  // namespace tgemm
