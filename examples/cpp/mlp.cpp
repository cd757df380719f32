// An int8 SwiGLU MLP with a residual, from LibTorch, beside the same MLP in float32.
#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/silu.h>
#include <tgemm/tgemm.h>

#include <iostream>

namespace {

at::Tensor int8_linear(const at::Tensor& x, const at::Tensor& weight, tgemm::Options options) {
  const auto [x_values, x_scale] = tgemm::quantize(x, at::kChar);
  const auto [weight_values, weight_scale] = tgemm::quantize(weight, at::kChar);
  options.scale_a = x_scale;
  options.scale_b = weight_scale.t();
  return tgemm::gemm(x_values, weight_values.t(), options);
}

float relative_error(at::Device device) {
  const at::Tensor x = at::randn({16, 256}, device);
  const at::Tensor gate_up = at::randn({1024, 256}, device) / 16;
  const at::Tensor down = at::randn({256, 512}, device) / 16;

  const at::Tensor hidden = int8_linear(x, gate_up, {.activation = "swiglu"});
  const at::Tensor y = int8_linear(hidden, down, {.c = x, .out_dtype = at::kFloat});

  const std::vector<at::Tensor> halves = x.matmul(gate_up.t()).chunk(2, -1);
  const at::Tensor expected = x + (at::silu(halves[0]) * halves[1]).matmul(down.t());
  return ((y - expected).norm() / expected.norm()).item<float>();
}

}  // namespace

int main() {
  try {
    at::manual_seed(0);
    const at::Device device = at::hasCUDA() ? at::kCUDA : at::kCPU;
    std::cout << "On " << device << ", the relative error of int8 is " << relative_error(device) << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
