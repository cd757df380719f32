#pragma once

#include "abi/view.h"
#include "kernels/device.cuh"

namespace tgemm {

// A position in the output: of a tile's, a strip's or a panel's first element.
struct Place {
  BatchIndex batch;
  uint32_t row;
  uint32_t column;

  TGEMM_DEVICE Place moved(uint32_t rows, uint32_t columns) const { return {batch, row + rows, column + columns}; }

  TGEMM_DEVICE Place scale_block() const { return {batch, row, column / kScaleBlock}; }

  template <class T>
  TGEMM_DEVICE T* in(const View& view) const {
    return static_cast<T*>(view.data) + view.offset(batch, row, column);
  }
};

}  // namespace tgemm
