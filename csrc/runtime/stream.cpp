#include "runtime/stream.h"

namespace tgemm {
namespace {

thread_local CapturedNode own_last_node;

// What the captured kernels up to that one may be writing, back to the last that waited for all before it.
thread_local std::optional<std::vector<AddressRange>> writes_of_chain;

void add_to_chain(const std::vector<AddressRange>& writes) {
  constexpr size_t kMostRanges = 1024;
  if (!writes_of_chain) return;
  for (const AddressRange& range : writes) {
    if (std::ranges::find(*writes_of_chain, range) == writes_of_chain->end()) writes_of_chain->push_back(range);
  }
  if (writes_of_chain->size() > kMostRanges) writes_of_chain.reset();
}

// An address as aligned as an allocator's, which nothing reads.
Workspace stand_in(int64_t /*bytes*/) {
  alignas(kCacheLine) static char memory = 0;
  return {Workspace(), &memory};
}

}  // namespace

Stream::Stream(int device, CUstream stream, Allocator allocator)
    : gpu_(Gpu::at(device)), stream_(stream), allocator_(allocator) {
  gpu_.bind_thread();
}

Stream::Stream(Rehearsal& rehearsal)
    : gpu_(rehearsal.gpu), stream_(nullptr), allocator_(&stand_in), rehearsal_(&rehearsal) {
  gpu_.bind_thread();
}

const DeviceFacts& Stream::facts() {
  if (facts_ == nullptr) facts_ = &gpu_.facts(stream_);
  return *facts_;
}

Workspace Stream::filled_workspace(int64_t bytes, uint8_t value) {
  Workspace memory = workspace(bytes);
  if (!rehearses()) driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(memory.get()), value, bytes, stream_);
  follows_fill_ = true;
  return memory;
}

std::optional<CapturedNode> Stream::last_captured_node() const {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  cuuint64_t capture = 0;
  size_t count = 0;
  driver().cuStreamGetCaptureInfo_v3(stream_, &status, &capture, nullptr, &nodes, &edges, &count);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return std::nullopt;
  return CapturedNode{capture, count == 1 ? nodes[0] : nullptr};
}

bool Stream::follows_known_writes() const {
  return !rehearses() && writes_of_chain && own_last_node.node != nullptr && last_captured_node() == own_last_node;
}

bool Stream::chain_writes(const AddressRange& range) {
  return !writes_of_chain ||
         std::ranges::any_of(*writes_of_chain, [&](const AddressRange& written) { return written.overlaps(range); });
}

void Stream::launch(const Kernel& kernel, const Grid& grid, void* params) {
  const auto narrow = [](int64_t value) { return static_cast<unsigned>(value); };
  const bool has_dependent_launch = gpu_.architecture() >= 90;
  const std::optional<CapturedNode> before = has_dependent_launch ? last_captured_node() : std::nullopt;
  // Each of our kernels waits for its predecessor in device code, which allows a programmatic dependent launch. That is
  // defined only after a kernel. In a graph it gains only after one of ours, which signals early, and else loses time.
  const bool follows_own = own_last_node.node != nullptr && before == own_last_node;
  const bool dependent = !follows_fill_ && (!before || follows_own);
  std::array<CUlaunchAttribute, 2> attributes{
      CUlaunchAttribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                        .value = {.programmaticStreamSerializationAllowed = dependent ? 1 : 0}},
      CUlaunchAttribute{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                        .value = {.clusterDim = {narrow(grid.cluster), 1, 1}}}};
  const unsigned attribute_count = !has_dependent_launch ? 0 : grid.cluster > 1 ? 2 : 1;
  const CUlaunchConfig config{
      narrow(grid.ctas), 1, 1, narrow(grid.threads), 1, 1, narrow(kernel.shared_bytes), stream_, attributes.data(),
      attribute_count};
  driver().cuLaunchKernelEx(&config, kernel.function, &params, nullptr);
  follows_fill_ = false;
  if (before) own_last_node = last_captured_node().value_or(CapturedNode{});
  if (before && !dependent) writes_of_chain.emplace();
  if (before && writes_) add_to_chain(writes_());
  else writes_of_chain.reset();
}

}  // namespace tgemm
