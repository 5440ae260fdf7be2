// XLA's buffers, for the handlers in ffi.cc. Only they, this file and handlers.h know XLA.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "vm/bytecode.h"
#include "xla/ffi/api/ffi.h"

namespace jseq {

namespace ffi = xla::ffi;
using ffi::DataType;

constexpr Dtype DtypeOf(DataType type) {
  return type == DataType::BF16  ? Dtype::kBfloat16
         : type == DataType::F16 ? Dtype::kFloat16
         : type == DataType::U8  ? Dtype::kInt8
                                 : Dtype::kFloat32;
}

// Reads a call's operands and then its results in order, and checks each. All have `rank` leading
// axes, which hold an ensemble and have size 1 in an operand that its members share. An empty array
// stands for one that is absent.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, size_t rank)
      : operands_(operands), results_(results) {
    for (size_t index = 0; index < operands.size() + results.size(); ++index) {
      const auto sizes = At(index).dimensions();
      if (sizes.size() < rank) continue;
      members_.resize(rank, 1);
      for (size_t axis = 0; axis < rank; ++axis) {
        members_[axis] = std::max(members_[axis], sizes[axis]);
      }
    }
    if (members_.size() != rank) throw std::invalid_argument("the arrays have too few axes");
  }

  size_t rank() const { return members_.size(); }
  Index members() const { return SizeOf(members_.begin(), members_.end()); }

  void Rewind(Index member) {
    member_ = member;
    next_ = 0;
  }

  void ExpectEndOfOperands() const { ExpectEnd(operands_.size()); }
  void ExpectEndOfResults() const { ExpectEnd(operands_.size() + results_.size()); }

  const uint8_t* NextFlags(Index count) {
    const ffi::AnyBuffer buffer = Take();
    if (buffer.element_count() == 0) return nullptr;
    if (buffer.element_type() != DataType::PRED || !HasMembers(buffer) ||
        SizeOfMember(buffer) != count) {
      throw std::invalid_argument("mask or resets has the wrong shape or dtype");
    }
    return static_cast<const uint8_t*>(PartOfMember(buffer));
  }

  std::vector<Array> RemainingArrays() {
    std::vector<Array> arrays;
    arrays.reserve(operands_.size() + results_.size());
    while (next_ < operands_.size() + results_.size()) {
      const ffi::AnyBuffer buffer = Take();
      const DataType type = buffer.element_type();
      if (Index(ffi::ByteWidth(type)) != BytesOf(DtypeOf(type)) || !HasMembers(buffer)) {
        throw std::invalid_argument("an array has the wrong shape or dtype");
      }
      arrays.push_back({{PartOfMember(buffer), DtypeOf(type)}, SizeOfMember(buffer), TookResult()});
    }
    return arrays;
  }

 protected:
  template <class Iterator>
  static Index SizeOf(Iterator begin, Iterator end) {
    return std::accumulate(begin, end, Index{1}, std::multiplies<>());
  }

  ffi::AnyBuffer At(size_t index) const {
    if (index < operands_.size()) {
      if (auto operand = operands_.get<ffi::AnyBuffer>(index); operand.has_value()) return *operand;
    } else if (auto result = results_.get<ffi::AnyBuffer>(index - operands_.size());
               result.has_value()) {
      return **result;
    }
    throw std::invalid_argument("wrong number of operands or results");
  }
  ffi::AnyBuffer Peek() const { return At(next_); }
  ffi::AnyBuffer Take() { return At(next_++); }

  // Of the buffer that was taken last.
  bool HasMembers(const ffi::AnyBuffer& buffer) const {
    const auto sizes = buffer.dimensions();
    const auto fits = [&](Index all, Index size) {
      return size == all || (size == 1 && !TookResult());
    };
    return sizes.size() >= rank() &&
           std::equal(members_.begin(), members_.end(), sizes.begin(), fits);
  }

  // Of a buffer that `HasMembers`.
  void* PartOfMember(const ffi::AnyBuffer& buffer) const {
    Index place = 0, count = 1, rest = member_;
    for (size_t axis = rank(); axis-- > 0; rest /= members_[axis]) {
      place += rest % members_[axis] % buffer.dimensions()[axis] * count;
      count *= buffer.dimensions()[axis];
    }
    return static_cast<char*>(buffer.untyped_data()) + buffer.size_bytes() / count * place;
  }

 private:
  Index SizeOfMember(const ffi::AnyBuffer& buffer) const {
    return SizeOf(buffer.dimensions().begin() + rank(), buffer.dimensions().end());
  }
  bool TookResult() const { return next_ > operands_.size(); }
  void ExpectEnd(size_t position) const {
    if (next_ != position) throw std::invalid_argument("wrong number of operands or results");
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  std::vector<Index> members_;
  size_t next_ = 0;
  Index member_ = 0;
};

}  // namespace jseq
