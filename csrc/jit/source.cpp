#include "jit/source.h"

namespace tgemm {

Source Entry::source() const {
  return {name,
          str("#include \"", header, "\"\nusing namespace tgemm;\n", preamble,  //
              "constexpr auto kKernel = ", spec, ";\n",                         //
              "extern \"C\" __global__ void __launch_bounds__(", launch_bounds, ") ", name, "(TGEMM_ARGUMENT ", params,
              " params) { ", body, "(params); }\n"),
          shared_bytes};
}

std::string label_of(const EpilogueSpec& spec) {
  if (spec.out == Type::none) return "";
  const std::string activation = spec.activation == Activation::none ? "" : "_" + name_of(spec.activation);
  return str(spec.gated ? "_gated" : "", activation, spec.user.any() ? "_program" : "", "_to_", name_of(spec.out),
             spec.quantize ? "_blocks" : "", spec.reductions > 0 ? "_reducing" : "");
}

std::string label_of(const GemmSpec& spec) {
  const Tile& tile = spec.tile;
  return str("tgemm_", name_of(spec.family),
             spec.grouped       ? "_grouped_"
             : spec.is_joined() ? "_joined_"
                                : "_",
             name_of(spec.a.type), is_low_bit(spec.a.type, spec.b.type) ? "_" + name_of(spec.b.type) : "",
             spec.block_scales.any()   ? "_blocks_"
             : spec.multiplies_terms() ? "_terms_"
                                       : "_",
             tile.m, "x", tile.n, tile.consumers == 2 ? "_pingpong" : "", spec.swapped ? "_swapped" : "",
             tile.slices > 1 ? "_sliced" : "", spec.split_mode == SplitMode::none ? "" : "_" + name_of(spec.split_mode),
             label_of(spec.epilogue));
}

}  // namespace tgemm
