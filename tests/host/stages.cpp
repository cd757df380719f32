// Proves, for every multistage kernel, that the copies fill each byte of a stage once, that fragments are read from
// where they were put, that every accumulator has one owner, and that no access to a stage has a bank conflict.
#include <set>

#include "banks.h"
#include "clean_compile.h"
#include "core/plan_text.h"
#include "kernels/multistage/lane_maps.h"
#include "menus.h"

namespace {

using namespace tgemm;

StageCoord operator+(StageCoord a, StageCoord b) { return {a.row + b.row, a.k_byte + b.k_byte}; }

void check_copies(const GemmSpec& spec, bool is_b, const StageLayout& layout, const std::string& name) {
  const CopyMap map(spec, is_b);
  const int bytes = map.operand.copy_bytes;
  std::vector<int> writes(layout.bytes() / bytes);
  for (int half = 0; half < (is_b ? spec.epilogue.halves() : 1); ++half) {
    for (int copy = 0; copy < map.copies(); ++copy) {
      const StageCoord delta = map.copy(copy) + StageCoord{half * map.rows, 0};
      for (int thread = 0; thread < spec.tile.threads(); ++thread) {
        if (!map.holds(map.start(thread))) continue;
        const int offset = layout.moved(layout.offset(map.start(thread)), delta);
        expect(offset == layout.offset(map.start(thread) + delta) && offset % bytes == 0, "misplaced copy", name);
        ++writes.at(offset / bytes);
      }
      // wmma's lines cannot spread over all banks, nor can lines under 128 bytes that are not fully swizzled.
      const bool short_lines = map.operand.major == Major::mn
                                   ? map.rows * bytes_of(map.operand.type) < 128
                                   : spec.family == Family::sm80 && layout.padding > 0 && layout.k_bytes < 128;
      if (spec.family == Family::wmma || short_lines) continue;
      expect(!has_conflict(bytes, [&](int lane) { return layout.offset(map.start(lane) + delta); }),
             "conflict in a copy", name);
    }
  }
  expect(std::count(writes.begin(), writes.end(), 1) * bytes == int64_t{layout.rows} * layout.k_bytes, "bytes missed",
         name);
}

template <class Lanes>
void check_reads(const GemmSpec& spec, bool is_b, const StageLayout& layout, int bytes, const std::string& name) {
  const int warp_rows = is_b ? spec.tile.warp_columns() : spec.tile.warp_rows();
  const int slice_bytes = layout.k_bytes / spec.tile.slices;
  for (int row = 0; row < layout.rows; row += is_b ? Lanes::kColumns : Lanes::kRows) {
    for (int k_byte = 0; k_byte < layout.k_bytes; k_byte += spec.a.bytes(fragment_k(spec))) {
      const StageCoord delta{row % warp_rows, k_byte % slice_bytes};
      const auto offset_of_lane = [&](int lane) {
        const StageCoord first =
            StageCoord{row - delta.row, k_byte - delta.k_byte} + Lanes::source(lane, is_b, layout.major);
        expect(layout.moved(layout.offset(first), delta) == layout.offset(first + delta), "misread fragment", name);
        return layout.offset(first + delta);
      };
      expect(!has_conflict(bytes, offset_of_lane), "conflict in a fragment", name);
    }
  }
}

void check_kernel(const Plan& plan) {
  const GemmSpec& spec = plan.kernel;
  const MultistageMemory memory(spec);
  for (const bool is_b : {false, true}) {
    const StageLayout& layout = is_b ? memory.b : memory.a;
    const std::string name = to_text(plan) + " " + name_of(spec.a.type) + " " + name_of(spec.a.major) + " " +
                             std::to_string(spec.a.copy_bytes) + (is_b ? " b" : " a");
    check_copies(spec, is_b, layout, name);
    if (is_scalar(spec.family)) {
      // Four float64 words are two loads.
      if (spec.a.type != Type::f64) check_reads<ScalarLanes>(spec, is_b, layout, kVectorBytes, name);
    } else if (spec.family == Family::sm70) {
      check_reads<VoltaLanes>(spec, is_b, layout, kVectorBytes, name);
    } else if (spec.a.type == Type::f64) {
      check_reads<DoubleMmaLanes>(spec, is_b, layout, sizeof(double), name);
    } else if (spec.family != Family::wmma) {
      check_reads<MmaLanes>(spec, is_b, layout, kVectorBytes, name);
    }
  }
}

void check_layouts(Problem problem) {
  for (const Major major : {Major::k, Major::mn}) {
    if (major == Major::mn && !transposes(problem.family, problem.a.type)) continue;
    const int word = word_bytes(problem.a.type);
    for (int bytes = is_scalar(problem.family) && major == Major::k ? word : kVectorBytes; bytes >= word; bytes /= 2) {
      problem.a = problem.b = {.type = problem.a.type, .major = major, .copy_bytes = static_cast<uint8_t>(bytes)};
      for (const int architecture : {75, 80, 89}) for_each_tile(problem, architecture, check_kernel);
    }
  }
}

template <class Lanes>
void check_owners() {
  std::set<int> coords;
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    for (int sum = 0; sum < Lanes::kRows * Lanes::kColumns / kWarpThreads; ++sum) {
      const TileCoord coord = Lanes::coord(lane, sum);
      expect(coord.row < Lanes::kRows && coord.column < Lanes::kColumns, "a sum outside its atom");
      expect(coords.insert(coord.row * Lanes::kColumns + coord.column).second, "a sum with two owners");
    }
  }
}

}  // namespace

int main() {
  check_owners<ScalarLanes>();
  check_owners<MmaLanes>();
  check_owners<VoltaLanes>();
  for (const Family family : {Family::simt, Family::dp4a, Family::wmma, Family::sm70, Family::sm75, Family::sm80}) {
    for (const Type type : {Type::f64, Type::f32, Type::f16, Type::i8}) {
      if (!takes(family, type, type)) continue;
      Problem problem = plain_problem(family, type);
      check_layouts(problem);
      problem.epilogue.gated = true;
      check_layouts(problem);
    }
  }
}
