#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "core/device_facts.h"
#include "jit/compiler.h"
#include "jit/source.h"
#include "runtime/driver.h"

namespace tgemm {

template <class Plain>
size_t hash_bytes(const Plain& value) {
  static_assert(std::has_unique_object_representations_v<Plain>);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&value), sizeof(value)});
}

struct Kernel {
  CUfunction function = nullptr;
  int shared_bytes = 0;
};

// One device, and the kernels that are loaded on it. Both live as long as the process.
class Gpu {
 public:
  static Gpu& at(int index);

  // A typical GPU that the machine need not have. Its kernels go no further than the disk cache.
  static Gpu& absent(int architecture);

  const std::string& name() const { return name_; }
  int architecture() const { return whole_.architecture; }

  // Driver calls fail on a thread that has not used CUDA yet, until it has a context.
  void bind_thread() const;

  // Of the SMs that the stream's context has, which in a green context are only some. The thread must be bound.
  const DeviceFacts& facts(CUstream stream);

  // Compiles or loads on first use. Only threads that want the same kernel wait for that.
  template <class Spec>
  const Kernel& kernel(const Spec& spec, Source (*source)(const Spec&)) {
    Entry& entry = entry_of(spec, source);
    if (!entry.ready.load(std::memory_order_acquire)) fill(entry, source(spec));
    return entry.kernel;
  }

  // Jobs that each compile and load a kernel. Any thread may run one.
  using Jobs = std::map<const void*, std::function<void()>>;

  template <class Spec>
  void add_job(Jobs& jobs, const Spec& spec, Source (*source)(const Spec&)) {
    Entry& entry = entry_of(spec, source);
    if (is_present_ && entry.ready.load(std::memory_order_acquire)) return;
    jobs.try_emplace(&entry, [this, &entry, spec, source] {
      bind_thread();
      fill(entry, source(spec));
    });
  }

 private:
  struct Key {
    uintptr_t source;
    std::array<char, 104> spec{};

    bool operator==(const Key&) const = default;
  };

  struct HashKey {
    size_t operator()(const Key& key) const { return hash_bytes(key); }
  };

  struct Entry {
    std::atomic<bool> ready{false};
    std::mutex loading;
    Kernel kernel;
  };

  // Neither is unique alone: a later context can get the same handle, and green contexts can share an id.
  using ContextName = std::pair<CUcontext, unsigned long long>;

  explicit Gpu(int index);
  explicit Gpu(const DeviceFacts& facts) : is_present_(false), whole_(facts) {}

  template <class Spec>
  Entry& entry_of(const Spec& spec, Source (*source)(const Spec&)) {
    static_assert(std::has_unique_object_representations_v<Spec> && sizeof(Spec) <= sizeof(Key::spec));
    Key key{reinterpret_cast<uintptr_t>(source)};
    std::memcpy(key.spec.data(), &spec, sizeof(spec));
    return entry_of(key);
  }

  Entry& entry_of(const Key& key);
  void fill(Entry& entry, const Source& source) const;
  DeviceFacts measure(CUcontext context);

  bool is_present_ = true;
  CUdevice device_ = 0;
  std::string name_;
  Output output_ = Output::cubin;
  DeviceFacts whole_;  // without the counts of clusters, which depend on the context
  std::shared_mutex mutex_;
  std::map<ContextName, DeviceFacts> contexts_;
  std::unordered_map<Key, Entry, HashKey> kernels_;
  Entry probe_;
};

}  // namespace tgemm
