#include "jit/disk_cache.h"

#include <c10/util/Exception.h>
#include <c10/util/env.h>
#include <c10/util/hash.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

namespace tgemm {
namespace {

namespace fs = std::filesystem;

// An entry is: the checksum of its name and the rest, the log, a zero byte, the cubin.
constexpr size_t kChecksumSize = 40;

std::string digest(const std::string& bytes) { return c10::sha1(bytes).str(); }

// Entries are code that will run, so no stranger may be able to put one there.
bool is_private(const fs::path& directory) {
  struct stat status {};
  return stat(directory.c_str(), &status) == 0 && (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & S_IWOTH) == 0;
}

bool write_atomically(const fs::path& path, const std::string& bytes) {
  std::string temporary = path.string() + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) return false;
  const bool whole = ::write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  if (close(file) == 0 && whole && rename(temporary.c_str(), path.c_str()) == 0) return true;
  unlink(temporary.c_str());
  return false;
}

fs::path from_environment(const char* name) { return c10::utils::get_env(name).value_or(""); }

}  // namespace

fs::path cache_directory() {
  if (fs::path chosen = from_environment("TGEMM_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = from_environment("XDG_CACHE_HOME"); !caches.empty()) return caches / "tgemm";
  const fs::path home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "tgemm";
}

CacheEntry::CacheEntry(const std::string& inputs) : directory_(cache_directory()), name_(digest(inputs) + ".kernel") {}

std::optional<Binary> CacheEntry::read() const {
  if (!is_private(directory_)) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(directory_ / name_, std::ios::binary).rdbuf();
  const std::string bytes = contents.str();
  if (bytes.size() < kChecksumSize) return std::nullopt;
  const std::string body = bytes.substr(kChecksumSize);
  if (!bytes.starts_with(digest(name_ + body))) return std::nullopt;
  const size_t log_size = body.find('\0');
  return Binary{.cubin = body.substr(log_size + 1), .log = body.substr(0, log_size)};
}

void CacheEntry::write(const Binary& binary) const {
  std::error_code ignored;  // a folder that is not there fails below
  if (fs::create_directories(directory_, ignored)) fs::permissions(directory_, fs::perms::owner_all, ignored);
  const std::string body = binary.log + '\0' + binary.cubin;
  if (is_private(directory_) && write_atomically(directory_ / name_, digest(name_ + body) + body)) return;
  TORCH_WARN_ONCE("tgemm: the kernel cache ", directory_,
                  " cannot be written, or is open to other users, so every "
                  "process will compile its kernels again. Set TGEMM_CACHE_DIR to a folder of your own.");
}

}  // namespace tgemm
