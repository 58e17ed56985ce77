#include <array>
#include <cmath>

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <c10/util/SmallVector.h>

#include <tessera/runtime/comm/reduce_kernel.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tessera::detail {
namespace {

using Inputs = std::span<const std::byte* const>;

template <typename Element, typename Combine>
[[gnu::always_inline]] inline void fold(std::byte* output, Inputs inputs, int64_t bytes,
                                        Combine combine) {
  using Wide = at::opmath_type<Element>;
  constexpr int64_t kBlock = 1024;
  const auto input = [&](size_t which) { return reinterpret_cast<const Element*>(inputs[which]); };
  const int64_t count = bytes / static_cast<int64_t>(sizeof(Element));
  std::array<Wide, kBlock> totals;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t length = std::min(kBlock, count - start);
    const Element* first = input(0) + start;
    const Element* last = input(inputs.size() - 1) + start;
    auto* result = reinterpret_cast<Element*>(output) + start;
    if (inputs.size() == 2) {
      for (int64_t index = 0; index < length; ++index) {
        result[index] = combine(Wide(first[index]), Wide(last[index]));
      }
      continue;
    }
    std::copy_n(first, length, totals.begin());
    for (size_t which = 1; which < inputs.size(); ++which) {
      const Element* next = input(which) + start;
      for (int64_t index = 0; index < length; ++index) {
        totals[index] = combine(totals[index], Wide(next[index]));
      }
    }
    std::copy_n(totals.begin(), length, result);
  }
}

[[gnu::always_inline]] inline bool sum_common_types(std::byte* output, Inputs inputs, int64_t bytes,
                                                    c10::ScalarType dtype) {
  if (dtype == at::kFloat) {
    fold<float>(output, inputs, bytes, std::plus<>());
  } else if (dtype == at::kBFloat16) {
    fold<at::BFloat16>(output, inputs, bytes, std::plus<>());
  } else if (dtype == at::kHalf) {
    fold<at::Half>(output, inputs, bytes, std::plus<>());
  } else {
    return false;
  }
  return true;
}

#if defined(__x86_64__)
// Written with intrinsics, since compilers vectorise neither the half-precision conversions nor a
// loop whose output may be one of its inputs.

/// Sixteen values, widened to fp32 in any order that `narrow` undoes.
struct Widened {
  __m256 first;
  __m256 second;
};

struct Floats {
  static constexpr int64_t kBytes = 64;

  [[gnu::target("avx2")]] static Widened widen(const std::byte* data) {
    const auto* values = reinterpret_cast<const float*>(data);
    return {_mm256_loadu_ps(values), _mm256_loadu_ps(values + 8)};
  }

  [[gnu::target("avx2")]] static void narrow(std::byte* data, const Widened& values) {
    _mm256_storeu_ps(reinterpret_cast<float*>(data), values.first);
    _mm256_storeu_ps(reinterpret_cast<float*>(data) + 8, values.second);
  }
};

struct Halves {
  static constexpr int64_t kBytes = 32;

  [[gnu::target("avx2,f16c")]] static Widened widen(const std::byte* data) {
    const auto* parts = reinterpret_cast<const __m128i*>(data);
    return {_mm256_cvtph_ps(_mm_loadu_si128(parts)), _mm256_cvtph_ps(_mm_loadu_si128(parts + 1))};
  }

  [[gnu::target("avx2,f16c")]] static void narrow(std::byte* data, const Widened& values) {
    auto* parts = reinterpret_cast<__m128i*>(data);
    _mm_storeu_si128(parts, _mm256_cvtps_ph(values.first, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(parts + 1, _mm256_cvtps_ph(values.second, _MM_FROUND_TO_NEAREST_INT));
  }
};

/// A bf16 is the upper half of an fp32, so each 32 bits hold an even value and an odd one.
struct Bfloats {
  static constexpr int64_t kBytes = 32;
  using Words [[gnu::vector_size(32)]] = uint32_t;

  [[gnu::target("avx2")]] static Widened widen(const std::byte* data) {
    const auto pairs = Words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(data)));
    return {__m256(pairs << 16U), __m256(pairs & 0xffff0000U)};
  }

  /// Rounds to nearest even. A NaN among sums of bf16 values has no low bits, so it stays one.
  [[gnu::target("avx2")]] static void narrow(std::byte* data, const Widened& values) {
    const auto even = Words(values.first) + 0x7fffU + (Words(values.first) >> 16U & 1U);
    const auto odd = Words(values.second) + 0x7fffU + (Words(values.second) >> 16U & 1U);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(data),
                        __m256i(even >> 16U | (odd & 0xffff0000U)));
  }
};

/// Returns how many bytes it has summed.
template <typename Format>
[[gnu::target("avx2,f16c")]] int64_t sum_vectors(std::byte* output, Inputs inputs, int64_t bytes) {
  constexpr int64_t kLookaheadBytes = 2048;
  const std::byte* first = inputs[0];
  const std::byte* second = inputs[1];
  int64_t done = 0;
  for (; done + Format::kBytes <= bytes; done += Format::kBytes) {
    __builtin_prefetch(first + done + kLookaheadBytes);
    __builtin_prefetch(second + done + kLookaheadBytes);
    auto total = Format::widen(first + done);
    auto next = Format::widen(second + done);
    for (const auto* input : inputs.subspan(2)) {
      total = {total.first + next.first, total.second + next.second};
      next = Format::widen(input + done);
      __builtin_prefetch(input + done + kLookaheadBytes);
    }
    Format::narrow(output + done, {total.first + next.first, total.second + next.second});
  }
  return done;
}

[[gnu::target("avx2,f16c")]] bool sum_with_avx2(std::byte* output, Inputs inputs, int64_t bytes,
                                                c10::ScalarType dtype) {
  const int64_t done = dtype == at::kFloat      ? sum_vectors<Floats>(output, inputs, bytes)
                       : dtype == at::kHalf     ? sum_vectors<Halves>(output, inputs, bytes)
                       : dtype == at::kBFloat16 ? sum_vectors<Bfloats>(output, inputs, bytes)
                                                : 0;
  if (done == bytes) {
    return true;
  }
  c10::SmallVector<const std::byte*, 16> rest;
  for (const auto* input : inputs) {
    rest.push_back(input + done);
  }
  return sum_common_types(output + done, rest, bytes - done, dtype);
}
#endif

bool sum_quickly(std::byte* output, Inputs inputs, int64_t bytes, c10::ScalarType dtype) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) {
    return sum_with_avx2(output, inputs, bytes, dtype);
  }
#endif
  return sum_common_types(output, inputs, bytes, dtype);
}

template <typename Value>
Value combine_any(Value left, Value right, ReduceOp op) {
  if constexpr (!c10::is_complex<Value>::value) {
    if (op == ReduceOp::Max || op == ReduceOp::Min) {
      const bool keeps_left = op == ReduceOp::Max ? left > right : left < right;
      return keeps_left || std::isnan(left) ? left : right;
    }
  }
  if constexpr (std::is_same_v<Value, bool>) {
    return op == ReduceOp::Product ? left && right : left || right;
  } else {
    return static_cast<Value>(op == ReduceOp::Product ? left * right : left + right);
  }
}

}  // namespace

void reduce_arrays(std::byte* output, Inputs inputs, int64_t bytes, c10::ScalarType dtype,
                   ReduceOp op) {
  if (op == ReduceOp::Sum && sum_quickly(output, inputs, bytes, dtype)) {
    return;
  }
  AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND3(at::kBool, at::kHalf, at::kBFloat16, dtype, "reduce", [&] {
    fold<scalar_t>(output, inputs, bytes,
                   [op](auto left, auto right) { return combine_any(left, right, op); });
  });
}

}  // namespace tessera::detail
