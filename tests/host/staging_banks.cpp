// Proves that stores into a staging buffer have no bank conflict, and put each value where TMA expects it.
#include <set>

#include "banks.h"
#include "device/layout/fragment.h"
#include "expect.h"

namespace {

using namespace tgemm;

// TMA's swizzles: bits 7 and up of an address are XORed into bits 4 and up, one for each doubling of the row.
int swizzled(int address, int row_bytes) { return address ^ ((address >> 3) & (row_bytes - 16)); }

template <int kBits, int kRowBytes>
void check_buffer() {
  using Layout = StagingLayout<kBits, kRowBytes>;
  const auto address = [](int row, int column) { return swizzled(row * kRowBytes + column * kBits / 8, kRowBytes); };
  std::set<int> written;
  for (int group = 0; group < Layout::kGroups; ++group) {
    for (const int lower : {0, 1}) {
      for (int lane = 0; lane < kWarpThreads; ++lane) {
        const int held = Layout::swaps_groups(lane) ? group ^ Layout::kGroupSwap : group;
        const int expected = address(fragment_row(lane, lower), fragment_column(lane, held));
        expect(Layout::store_offset(lane, group, lower) == expected, "misplaced pair", kBits, kRowBytes, lane, group);
        expect(Layout::pair_offset(lane, held, lower) == expected, "misread pair", kBits, kRowBytes, lane, group);
        written.insert(expected);
      }
      expect(!has_conflict(kBits / 4, [&](int lane) { return Layout::store_offset(lane, group, lower); }),
             "conflict in a store of pairs", kBits, kRowBytes, group);
    }
    if (kBits == 16 && group % 2 == 0) {
      expect(!has_conflict(kVectorBytes, [&](int lane) { return Layout::stmatrix_offset(lane, group); }),
             "conflict in stmatrix", kRowBytes, group);
    }
  }
  expect(written.size() == kSubtileRows * Layout::kColumns / 2, "pairs missing", kBits, kRowBytes);
}

// A tile is a multiple of 16 columns wide, so no staging buffer is narrower.
template <int kBits, int kRowBytes = 128>
void check_width() {
  check_buffer<kBits, kRowBytes>();
  if constexpr (kRowBytes > kVectorBytes && kRowBytes / 2 * 8 / kBits >= 16) check_width<kBits, kRowBytes / 2>();
}

}  // namespace

int main() {
  expect(has_conflict(4, [](int lane) { return fragment_row(lane, 0) * 128 + fragment_column(lane, 0) * 2; }),
         "a panel without a swizzle must show conflicts");
  check_width<64>();
  check_width<32>();
  check_width<16>();
  check_width<8>();
  check_width<4>();
}
