// The multistage kernel's shared-memory map.
#pragma once

#include "core/spec.h"

namespace tgemm {

// sm70 and sm75 stage through registers on any GPU, as they must on the ones that they are named for.
constexpr bool copies_asynchronously(Family family, int architecture) {
  return architecture >= 80 && family != Family::sm70 && family != Family::sm75;
}

// How many values of K one fragment holds.
constexpr int fragment_k(const GemmSpec& spec) {
  const Type type = spec.a.mma_type;
  const bool short_fragment = spec.family == Family::sm70 || (spec.family == Family::wmma && bits_of(type) == 8);
  return 8 * (is_scalar(spec.family) ? word_bytes(type) : short_fragment ? 16 : 32) / bits_of(type);
}

// A position in an operand's tile. The rows of b are the columns of the product.
struct StageCoord {
  int row;
  int k_byte;
};

// One operand's tile in a stage: a line for each row (K-major), or for each `unit_bytes` of K (MN-major).
struct StageLayout {
  int rows;
  int k_bytes;
  Major major;
  int unit_bytes;
  int padding;  // after each line, against bank conflicts. Without any, the vectors of a line are swizzled.

  constexpr int pitch() const { return (major == Major::k ? k_bytes : rows * unit_bytes) + padding; }
  constexpr int bytes() const { return round_up((major == Major::k ? rows : k_bytes / unit_bytes) * pitch(), 128); }

  constexpr int offset(StageCoord coord) const {
    const int line = major == Major::k ? coord.row : coord.k_byte / unit_bytes;
    const int plain = line * pitch() + (major == Major::k ? coord.k_byte : coord.row * unit_bytes);
    if (padding > 0) return plain;
    return plain ^ (plain / max(pitch(), 128) % (min(pitch(), 128) / kVectorBytes) * kVectorBytes);
  }

  // The offset of the sum of two coordinates that have no bit in common, given the first's. For a constant `delta`
  // this costs one instruction or none.
  constexpr int moved(int first, StageCoord delta) const {
    const int distance = offset(delta);
    return padding > 0 ? first + distance : (first ^ distance % 128) + distance / 128 * 128;
  }
};

constexpr StageLayout stage_layout(const GemmSpec& spec, const OperandSpec& operand, int rows) {
  const int k_bytes = operand.bytes(spec.tile.k);
  const int word = word_bytes(operand.type);
  if (is_scalar(spec.family)) return {rows, k_bytes, Major::mn, word, 4 * word};
  // Rows of e4m7 are no power of two long, so they lie an odd number of vectors apart.
  if (operand.type == Type::e4m7) return {rows, k_bytes, Major::k, 1, k_bytes % 32 == 0 ? kVectorBytes : 32};
  // wmma knows no swizzle, and float64 is read in chunks that are too small for one.
  const int padding = spec.family == Family::wmma ? kVectorBytes : operand.type == Type::f64 ? 4 * word : 0;
  return {rows, k_bytes, operand.major, bytes_of(operand.type), padding};
}

// A K-major window of scales or zero points may hold the groups of several stages, and is then copied once for those.
// Splits start on k-tiles, and so must tables.
constexpr int stages_per_table(const GemmSpec& spec) {
  const auto reach = [&](Type type, Major major) {
    if (type == Type::none) return spec.k_tile();
    return major == Major::k ? spec.window_bytes(type) / bytes_of(type) * spec.b.group : 0;
  };
  const int k = min(reach(spec.b.scale, spec.b.scale_major), reach(spec.b.zero, spec.b.zero_major));
  return spec.block_scales.any() ? 1 : max(1, min(k, spec.k_tile()) / spec.tile.k);
}

// Byte offsets: [stages | scales | gathered rows' sources | broadcast table]. The epilogue reuses the stages, for
// `round_rows` rows at a time.
struct MultistageMemory {
  StageLayout a, b;
  int stage_bytes;
  int staging_pitch;  // in elements
  int round_rows;
  int scales, sources, table, total;

  constexpr explicit MultistageMemory(const GemmSpec& spec)
      : a(stage_layout(spec, spec.a, spec.tile.m)),
        b(stage_layout(spec, spec.b, spec.tile.n)),
        stage_bytes(a.bytes() + b.bytes()),
        staging_pitch(spec.tile.n + (is_scalar(spec.family) ? 4 : 8)),
        round_rows(rows_that_fit(spec)),
        scales(max(spec.stages * stage_bytes, staging_bytes(spec, round_rows))),
        // Scales are used after their stage has been handed back, so their ring is one longer.
        sources(scales + (spec.stages + 1) * spec.scale_bytes()),
        table(sources + spec.source_bytes()),
        total(table + spec.epilogue.broadcast_bytes(spec.tile.m, spec.tile.n)) {}

 private:
  constexpr int staging_bytes(const GemmSpec& spec, int rows) const {
    return spec.tile.slices * rows * staging_pitch * bytes_of(spec.epilogue.accumulator);
  }

  constexpr int rows_that_fit(const GemmSpec& spec) const {
    int rows = spec.tile.m;
    while (rows > kSubtileRows && staging_bytes(spec, rows) > spec.stages * stage_bytes) rows /= 2;
    return rows;
  }
};

}  // namespace tgemm
