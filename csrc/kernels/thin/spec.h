// How the thin kernel's threads form teams, its shared memory, and the loads that it has in flight.
#pragma once

#include "core/spec.h"

namespace tgemm {

constexpr int kThinThreads = 256;

// The values of K that a thread multiplies in one step.
constexpr int thin_depth(Type type) { return widest_copy(type, Family::thin, Major::k) / bytes_of(type); }

// A team computes one work tile, with a thread for each slice of K. Neighbouring lanes read neighbouring bytes of b:
// they are one team's slices if b is K-major, and else the same slice of neighbouring teams.
struct Teams {
  int slices;
  int count;
  bool slices_adjoin;

  constexpr explicit Teams(const GemmSpec& spec)
      : slices(spec.tile.slices), count(kThinThreads / slices), slices_adjoin(spec.b.major == Major::k) {}

  constexpr int team_of(int thread) const { return slices_adjoin ? thread / slices : thread % count; }
  constexpr int slice_of(int thread) const { return slices_adjoin ? thread % slices : thread / count; }

  // How many of a team's threads share a warp, how many lanes apart they are, and how many warps the team spans.
  constexpr int lanes() const { return slices_adjoin ? min(slices, kWarpThreads) : ceil_div(kWarpThreads, count); }
  constexpr int lane_distance() const { return slices_adjoin ? 1 : count; }
  constexpr int warps() const { return slices / lanes(); }
};

// The quads that warps hand over: [warps of a team, rows, halves, teams].
constexpr int thin_shared_bytes(const GemmSpec& spec) {
  const Teams teams(spec);
  return teams.warps() * teams.count * spec.tile.m * spec.tile.n * bytes_of(spec.epilogue.accumulator);
}

// The registers that one step's loads of b fill. A copy of less than a word takes a whole one.
constexpr int thin_step_registers(const GemmSpec& spec) {
  return spec.tile.n * spec.b.bytes(spec.tile.k) / min<int>(spec.b.copy_bytes, 4);
}

// How many steps' loads are in flight together. With one row, b's are nearly all that a thread holds.
constexpr int thin_steps_at_once(const GemmSpec& spec) {
  constexpr int kMostValuesOfA = 128;
  if (spec.a.major == Major::mn) return 1;  // each value of a has an address of its own
  const int registers_for_b = spec.tile.m == 1 ? 64 : 32;
  return max(1, min(registers_for_b / thin_step_registers(spec), min(4, kMostValuesOfA / (spec.tile.m * spec.tile.k))));
}

}  // namespace tgemm
