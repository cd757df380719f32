// Compiles the kernels that no plan exposes: reduce, repack and quantize. Run it in csrc/.
#include <deque>
#include <filesystem>
#include <fstream>
#include <vector>

#include "expect.h"
#include "jit/compiler.h"
#include "jit/source.h"

using namespace tgemm;

std::span<const Header> tgemm::embedded_headers() {
  static std::deque<std::string> strings;
  static std::vector<Header> headers;
  if (!headers.empty()) return headers;
  for (const char* folder : {"abi", "kernels"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.is_directory()) continue;
      std::ifstream file(entry.path());
      headers.push_back(
          {strings.emplace_back(entry.path()).c_str(),
           strings.emplace_back(std::istreambuf_iterator(file), std::istreambuf_iterator<char>()).c_str()});
    }
  }
  return headers;
}

template <class Spec>
void expect_clean(const Spec& spec) {
  const std::string log = compile(source_of(spec).text, 90).log;
  expect(log.find(" 0 bytes stack frame, 0 bytes spill stores") != std::string::npos, log);
  expect(log.find("warning") == std::string::npos, log);
}

int main() {
  for (const Type sum : {Type::f32, Type::i32, Type::f64}) {
    expect_clean(ReduceSpec{{.accumulator = sum, .out = sum, .exact = sum == Type::i32}});
    expect_clean(ReduceSpec{{.accumulator = sum,
                             .out = Type::u4,
                             .c = Type::e4m3,
                             .bias = Type::bf16,
                             .scale_a = Type::f32,
                             .scale_b = Type::f16,
                             .out_scale = Type::f32,
                             .activation = Activation::gelu,
                             .gated = true,
                             .zero_a = sum == Type::i32,
                             .out_zero = true}});
  }
  for (const bool flag : {false, true}) {
    expect_clean(RepackSpec{1, flag});
    expect_clean(RepackSpec{2, flag});
    expect_clean(QuantizeSpec{Type::bf16, Type::i8, QuantizePass::row, flag});
    expect_clean(QuantizeSpec{Type::f32, Type::e4m3, QuantizePass::tensor_max, flag});
    expect_clean(QuantizeSpec{Type::f16, Type::e5m2, QuantizePass::tensor_apply, flag});
  }
}
