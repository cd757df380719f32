// From an operand's stored bits to the registers of a matrix instruction: unpack, decode and scale.
#pragma once

#include "device/weights/scale.cuh"

namespace tgemm {

// `Values` takes the Unpacker's codes the rest of the way, with what it has worked out for their Group.
template <class Unpacker, class Values>
class DequantizerOf : public Values {
 public:
  using Stored = typename Unpacker::Stored;

  TGEMM_DEVICE RowFragment operator()(const Stored& stored, const typename Values::Group& group) const {
    const RowFragment codes = unpack_(stored);
    return {{this->values(codes.at[0], group), this->values(codes.at[1], group)}};
  }

 private:
  Unpacker unpack_;
};

template <OperandSpec kOperand, Type kScale>
using ToHalves =
    DequantizerOf<PairUnpacker<kOperand.type, kOperand.mma_type>,
                  Select<kOperand.type == Type::e4m7, Fp12Decoder<kOperand.mma_type>, PairScaler<kOperand, kScale>>>;

template <OperandSpec kOperand>
using ToFp8 =
    DequantizerOf<QuadUnpacker,
                  Select<kOperand.mma_type == Type::e5m2, MxScaler, QuadDecoder<kOperand.type, kOperand.zero>>>;

// With kScaled it gives (value - zero) * scale, rounded once, and otherwise value - zero.
template <OperandSpec kOperand, bool kScaled>
using Dequantizer =
    Select<is_fp8(kOperand.mma_type), ToFp8<kOperand>, ToHalves<kOperand, kScaled ? kOperand.scale : Type::none>>;

}  // namespace tgemm
