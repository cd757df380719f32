#pragma once

#include <filesystem>
#include <optional>

#include "jit/compiler.h"

namespace tgemm {

// $TGEMM_CACHE_DIR, or tgemm in the user's cache folder. Empty for a process without a home.
std::filesystem::path cache_directory();

// The file for one compilation. Many processes may read and write it at once.
class CacheEntry {
 public:
  // `setting` is everything besides the source that the cubin depends on.
  CacheEntry(const std::string& setting, const std::string& source);

  // Nothing if the entry is missing, damaged or not to be trusted.
  std::optional<Binary> read() const;

  // Warns, once a process, if it cannot, and says why.
  void write(const Binary& binary) const;

 private:
  std::filesystem::path directory_;
  std::string name_;
};

}  // namespace tgemm
