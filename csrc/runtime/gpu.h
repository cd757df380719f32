#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "core/plan.h"
#include "jit/compiler.h"
#include "jit/source.h"
#include "runtime/driver.h"

namespace tgemm {

inline int shared_bytes_of(const GemmSpec& spec) {
  return spec.family == Family::sm90 ? Sm90Memory(spec).total : MultistageMemory(spec).total;
}
int shared_bytes_of(const auto& /*pass*/) { return 0; }

struct Kernel {
  CUfunction function = nullptr;
  int shared_bytes = 0;
};

// One device, and the kernels that are loaded on it. Both live as long as the process.
class Gpu {
 public:
  static Gpu& at(int index);

  const std::string& name() const { return name_; }

  // The thread must be bound.
  const DeviceFacts& facts();

  // Driver calls fail on a thread that has not used CUDA yet, until it has a context.
  void bind_thread() const;

  // Compiles or loads on first use. Only threads that want the same kernel wait for that.
  template <class Spec>
  const Kernel& kernel(const Spec& spec) {
    Slot& slot = slot_of(spec);
    if (!slot.ready.load(std::memory_order_acquire)) fill(slot, source_of(spec), shared_bytes_of(spec));
    return slot.kernel;
  }

 private:
  struct Slot {
    std::atomic<bool> ready{false};
    std::mutex loading;
    Kernel kernel;
  };

  struct HashBytes {
    template <class Spec>
    size_t operator()(const Spec& spec) const {
      static_assert(std::has_unique_object_representations_v<Spec>);
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(&spec), sizeof(spec)});
    }
  };

  template <class Spec>
  using Table = std::unordered_map<Spec, Slot, HashBytes>;

  explicit Gpu(int index);

  template <class Spec>
  Slot& slot_of(const Spec& spec) {
    auto& table = std::get<Table<Spec>>(tables_);
    {
      const std::shared_lock reading(tables_mutex_);
      if (const auto found = table.find(spec); found != table.end()) return found->second;
    }
    const std::unique_lock writing(tables_mutex_);
    return table[spec];
  }

  void fill(Slot& slot, const Source& source, int shared_bytes) const;

  CUdevice device_ = 0;
  std::string name_;
  Output output_ = Output::cubin;
  std::once_flag facts_known_;
  DeviceFacts facts_;
  std::shared_mutex tables_mutex_;
  std::tuple<Table<GemmSpec>, Table<ReduceSpec>, Table<RepackSpec>, Table<QuantizeSpec>> tables_;
};

}  // namespace tgemm
