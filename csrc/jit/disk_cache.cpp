#include "jit/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <random>

#include "core/messages.h"

namespace tgemm {
namespace {

namespace fs = std::filesystem;

// An entry is: the checksum of its name and the rest, the log, a zero byte, the cubin.
constexpr int kDigestSize = 16;

// Others may read, as when root fills an image's cache for a service. The umask can narrow this.
constexpr mode_t kFolderMode = 0755;
constexpr mode_t kEntryMode = 0644;

std::string hex(size_t value, int digits) { return str(std::hex, std::setfill('0'), std::setw(digits), value); }
std::string digest(const std::string& bytes) { return hex(std::hash<std::string>()(bytes), kDigestSize); }

std::string with_cause(const char* failure) { return str(failure, " (", std::strerror(errno), ")"); }

// Entries are code that will run, so no stranger may be able to put one there. Empty if there is no objection.
std::string objection_to(const fs::path& directory) {
  struct stat status {};
  if (stat(directory.c_str(), &status) != 0) return with_cause("cannot be opened");
  if (status.st_uid != geteuid() && status.st_uid != 0) return "belongs to another user";
  if ((status.st_mode & S_IWOTH) != 0) return "is open to writing by any user";
  return faccessat(AT_FDCWD, directory.c_str(), X_OK, AT_EACCESS) == 0 ? "" : with_cause("cannot be read");
}

// Returns what went wrong, if anything.
std::string write_atomically(const fs::path& path, const std::string& bytes) {
  const std::string temporary = str(path.string(), ".", std::random_device()());
  const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kEntryMode);
  if (file < 0) return with_cause("cannot be written");
  const bool whole = ::write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  if (close(file) == 0 && whole && rename(temporary.c_str(), path.c_str()) == 0) return "";
  std::string failure = with_cause("cannot be written");
  unlink(temporary.c_str());
  return failure;
}

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Dockerfiles and service files set variables with no shell to expand a ~.
fs::path path_in(const char* name) {
  const std::string path = variable(name);
  return path == "~" || path.starts_with("~/") ? variable("HOME") + path.substr(1) : path;
}

}  // namespace

fs::path cache_directory() {
  if (fs::path chosen = path_in("TGEMM_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = path_in("XDG_CACHE_HOME"); !caches.empty()) return caches / "tgemm";
  const fs::path home = variable("HOME");
  return home.empty() ? home : home / ".cache" / "tgemm";
}

CacheEntry::CacheEntry(const std::string& setting, const std::string& source)
    : directory_(cache_directory()), name_(digest(setting) + digest(source) + hex(source.size(), 8) + ".kernel") {}

std::optional<Binary> CacheEntry::read() const {
  if (!objection_to(directory_).empty()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(directory_ / name_, std::ios::binary).rdbuf();
  const std::string bytes = contents.str();
  if (bytes.size() < kDigestSize) return std::nullopt;
  const std::string body = bytes.substr(kDigestSize);
  if (!bytes.starts_with(digest(name_ + body))) return std::nullopt;
  const size_t log_size = body.find('\0');
  return Binary{.cubin = body.substr(log_size + 1), .log = body.substr(0, log_size)};
}

void CacheEntry::write(const Binary& binary) const {
  fs::path folder;
  for (const fs::path& name : directory_) mkdir((folder /= name).c_str(), kFolderMode);  // a failure shows below
  std::string failure = objection_to(directory_);
  const fs::path path = directory_ / name_;
  const std::string body = binary.log + '\0' + binary.cubin;
  if (failure.empty()) failure = write_atomically(path, digest(name_ + body) + body);
  static std::atomic<bool> warned{false};
  if (failure.empty() || warned.exchange(true)) return;
  if (faccessat(AT_FDCWD, path.c_str(), R_OK, AT_EACCESS) != 0 && errno == EACCES)
    failure = with_cause("cannot be read");
  warn("the kernel cache ", directory_, " ", failure,
       ", so every process will compile this kernel again. Set TGEMM_CACHE_DIR to a folder of your own.");
}

}  // namespace tgemm
