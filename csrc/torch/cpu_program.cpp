// Runs an epilogue's Dataflow, a step at a time, on whole tensors.
#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/where.h>

#include "core/dataflow.h"
#include "torch/cpu.h"
#include "torch/dtypes.h"

namespace tgemm::cpu {
namespace {

at::Tensor columns_of(const at::Tensor& tensor, ColumnChoice columns) {
  if (columns.halving == Halving::none || tensor.size(-1) == 1) return tensor;
  if (columns.halving == Halving::alternating) return tensor.slice(-1, columns.half, std::nullopt, 2);
  return tensor.chunk(2, -1)[columns.half];
}

at::Tensor rounded_to(Type type, const at::Tensor& x) {
  return convertible(x, type).to(dtype_of(type)).to(x.scalar_type());
}

class Interpreter {
 public:
  Interpreter(const at::Tensor& sums, const Views& views, const Checked& checked)
      : sums_(sums),
        views_(views),
        checked_(checked),
        number_type_(checked.epilogue.exact                      ? at::kLong
                     : checked.epilogue.accumulator == Type::f64 ? at::kDouble
                                                                 : at::kFloat) {}

  std::vector<std::pair<SinkKind, at::Tensor>> run(const Dataflow& flow) const {
    std::vector<size_t> last_use(flow.steps.size());
    for (size_t at = 0; at < flow.steps.size(); ++at) {
      for (int i = 0; i < facts_of(flow.steps[at].opcode).operands; ++i) last_use[flow.steps[at].operands.at(i)] = at;
    }
    for (const Sink& sink : flow.sinks) last_use[sink.value] = flow.steps.size();
    std::vector<at::Tensor> values(flow.steps.size());
    for (size_t at = 0; at < flow.steps.size(); ++at) {
      const Step& step = flow.steps[at];
      values[at] = value_of(step, values[step.operands[0]], values[step.operands[1]], values[step.operands[2]]);
      for (int i = 0; i < facts_of(step.opcode).operands; ++i) {
        if (last_use[step.operands.at(i)] == at) values[step.operands.at(i)].reset();
      }
    }
    std::vector<std::pair<SinkKind, at::Tensor>> outputs;
    for (const Sink& sink : flow.sinks) outputs.emplace_back(sink.kind, values[sink.value]);
    return outputs;
  }

 private:
  at::Tensor number(double value) const { return sums_.new_full({}, value, at::kDouble).to(number_type_); }

  at::Tensor value_of(const Step& step, const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) const {
    switch (step.opcode) {
      case Opcode::sum: return columns_of(sums_, step.columns);
      case Opcode::load: return columns_of(views_[step.slot], step.columns).to(step.integer ? at::kLong : number_type_);
      case Opcode::alpha: return number(checked_.alpha);
      case Opcode::beta: return number(checked_.beta);
      case Opcode::number: return number(checked_.numbers.at(step.index));
      case Opcode::constant: return number(step.constant);
      case Opcode::widen: return a.to(number_type_);
      case Opcode::minus_product: return (a - b * c).to(at::kInt);
      case Opcode::fma: return a * b + c;
      case Opcode::saturating_fma:
        return at::where(c.bitwise_xor(a * b) < 0, c, c.clamp(-(1L << 61), 1L << 61)) + a * b;
      case Opcode::reciprocal: return a.reciprocal();
      case Opcode::add: return a + b;
      case Opcode::sub: return a - b;
      case Opcode::mul: return a * b;
      case Opcode::div: return a / b;
      case Opcode::neg: return -a;
      case Opcode::abs: return a.abs();
      case Opcode::minimum: return a.minimum(b);
      case Opcode::maximum: return a.maximum(b);
      case Opcode::lt: return (a < b).to(number_type_);
      case Opcode::le: return (a <= b).to(number_type_);
      case Opcode::eq: return (a == b).to(number_type_);
      case Opcode::ne: return (a != b).to(number_type_);
      case Opcode::where: return at::where(a != 0, b, c);
      case Opcode::round: return a.round();
      case Opcode::pow: return a.pow(b);
      case Opcode::exp: return a.exp();
      case Opcode::expm1: return a.expm1();
      case Opcode::log: return a.log();
      case Opcode::log1p: return a.log1p();
      case Opcode::sqrt: return a.sqrt();
      case Opcode::rsqrt: return a.rsqrt();
      case Opcode::sin: return a.sin();
      case Opcode::cos: return a.cos();
      case Opcode::erf: return a.erf();
      case Opcode::tanh: return a.tanh();
      case Opcode::sigmoid: return a.sigmoid();
      case Opcode::relu: return at::where(a < 0, 0, a);
      case Opcode::silu: return at::silu(a);
      case Opcode::gelu: return a * (0.5 * (a * -M_SQRT1_2).erfc());  // ATen's own gives NaN for infinity
      case Opcode::gelu_tanh:
      case Opcode::coarse_gelu_tanh: return at::gelu(a, "tanh");
      case Opcode::to_f32: return rounded_to(Type::f32, a);
      case Opcode::to_f16: return rounded_to(Type::f16, a);
      case Opcode::to_bf16: return rounded_to(Type::bf16, a);
      case Opcode::to_e4m3: return rounded_to(Type::e4m3, a);
      case Opcode::to_e5m2: return rounded_to(Type::e5m2, a);
      // A Dataflow has none of these left.
      case Opcode::first:
      case Opcode::second:
      case Opcode::even:
      case Opcode::odd:
      case Opcode::y:
      case Opcode::tensor: break;
    }
    TORCH_INTERNAL_ASSERT(false);
  }

  const at::Tensor& sums_;
  const Views& views_;
  const Checked& checked_;
  at::ScalarType number_type_;
};

}  // namespace

std::vector<std::pair<SinkKind, at::Tensor>> run_epilogue(const at::Tensor& sums, const Views& views,
                                                          const Checked& checked) {
  return Interpreter(sums, views, checked).run(dataflow_of(checked.epilogue));
}

}  // namespace tgemm::cpu
