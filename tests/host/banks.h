#pragma once

#include <map>

#include "core/types.h"

namespace tgemm {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

// Shared memory serves as many lanes at once as make up 128 bytes. Those conflict if they want two words of one bank.
template <class Offset>
bool has_conflict(int bytes, Offset offset_of_lane) {
  const int lanes_at_once = min(kWarpThreads, kBanks * kBankBytes / bytes);
  for (int first = 0; first < kWarpThreads; first += lanes_at_once) {
    std::map<int, int> word_of_bank;
    for (int lane = first; lane < first + lanes_at_once; ++lane) {
      for (int byte = 0; byte < bytes; ++byte) {
        const int word = (offset_of_lane(lane) + byte) / kBankBytes;
        if (word_of_bank.try_emplace(word % kBanks, word).first->second != word) return true;
      }
    }
  }
  return false;
}

}  // namespace tgemm
