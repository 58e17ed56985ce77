#include <numeric>

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/support/parallel.h>

#define TESSERA_FOR_FLOATS(tensor, ...)                                                      \
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, (tensor).scalar_type(), "fused", \
                                  __VA_ARGS__)

namespace tessera::detail {
namespace {

constexpr int64_t kRowsPerBlock = 32;

int64_t count_blocks(int64_t rows) {
  return (rows + kRowsPerBlock - 1) / kRowsPerBlock;
}

int64_t count_rows(const at::Tensor& tensor) {
  return tensor.numel() / std::max<int64_t>(tensor.size(-1), 1);
}

/// In fp32, `visit` is compiled for the processor's vectors too. It must be TESSERA_INLINED.
template <typename Element, typename Visit>
void for_each_row(int64_t rows, const Visit& visit) {
  for_each_task(count_blocks(rows), [&](int64_t block) {
    const auto visit_block = [&](auto /*set*/) TESSERA_INLINED {
      const int64_t first = block * kRowsPerBlock;
      for (int64_t row = first; row < std::min(first + kRowsPerBlock, rows); ++row) {
        visit(row);
      }
    };
    if constexpr (std::is_same_v<Element, float>) {
      vectorised(visit_block);
    } else {
      visit_block(Portable());
    }
  });
}

/// Separate lanes, so that the compiler may vectorise without reordering a sum.
template <typename Wide, typename Term>
TESSERA_INLINED inline Wide sum_of(int64_t count, Term term) {
  constexpr int64_t kSums = 16;
  std::array<Wide, kSums> lanes{};
  int64_t index = 0;
  for (; index + kSums <= count; index += kSums) {
    for (int64_t lane = 0; lane < kSums; ++lane) {
      lanes[lane] += term(index + lane);
    }
  }
  Wide total = std::accumulate(lanes.begin(), lanes.end(), Wide{0});
  for (; index < count; ++index) {
    total += term(index);
  }
  return total;
}

template <typename Element, typename Wide = at::opmath_type<Element>>
TESSERA_INLINED inline Wide inverse_root_mean_square(const Element* row, int64_t width,
                                                     double epsilon) {
  const auto squares = sum_of<Wide>(
      width, [=](int64_t index) TESSERA_INLINED { return Wide(row[index]) * Wide(row[index]); });
  return 1 / std::sqrt(squares / static_cast<Wide>(width) + static_cast<Wide>(epsilon));
}

template <typename Element, typename Wide = at::opmath_type<Element>>
TESSERA_INLINED inline void normalize_row(Element* result, const Element* input,
                                          const Element* weight, int64_t width, double epsilon) {
  const Wide scale = inverse_root_mean_square(input, width, epsilon);
  for (int64_t index = 0; index < width; ++index) {
    result[index] = Wide(input[index]) * scale * Wide(weight[index]);
  }
}

template <typename Element, typename Wide>
TESSERA_INLINED inline void normalize_row_backward(Element* __restrict result,
                                                   Wide* __restrict weight_total,
                                                   const Element* gradient, const Element* input,
                                                   const Element* weight, int64_t width,
                                                   double epsilon) {
  const Wide scale = inverse_root_mean_square(input, width, epsilon);
  const Wide along =
      sum_of<Wide>(width,
                   [=](int64_t index) TESSERA_INLINED {
                     return Wide(gradient[index]) * Wide(weight[index]) * Wide(input[index]);
                   }) *
      scale / static_cast<Wide>(width);
  for (int64_t index = 0; index < width; ++index) {
    const Wide normalized = Wide(input[index]) * scale;
    result[index] = scale * (Wide(gradient[index]) * Wide(weight[index]) - normalized * along);
    weight_total[index] += Wide(gradient[index]) * normalized;
  }
}

/// `of_gate` comes in as the sigmoid of the gate.
template <typename Element, typename Wide>
TESSERA_INLINED inline void gate_row_backward(Wide* __restrict of_gate, Element* __restrict of_up,
                                              const Element* gradient, const Element* gate,
                                              const Element* up, int64_t width) {
  for (int64_t index = 0; index < width; ++index) {
    const Wide sigmoid = of_gate[index];
    const Wide common = Wide(gradient[index]) * sigmoid;
    of_up[index] = common * Wide(gate[index]);
    of_gate[index] = common * Wide(up[index]) * (1 + Wide(gate[index]) * (1 - sigmoid));
  }
}

template <typename Element, typename Wide>
TESSERA_INLINED inline void rotate_head(Element* __restrict result, const Element* head,
                                        const Wide* cosines, const Wide* sines, int64_t pairs,
                                        int64_t size) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const Wide first = head[pair];
    const Wide second = head[pair + pairs];
    result[pair] = first * cosines[pair] - second * sines[pair];
    result[pair + pairs] = second * cosines[pair] + first * sines[pair];
  }
  std::copy(head + 2 * pairs, head + size, result + 2 * pairs);
}

/// The rows of a contiguous tensor.
template <typename Element>
struct Rows {
  explicit Rows(const at::Tensor& tensor)
      : dense(tensor.contiguous()), data(dense.data_ptr<Element>()), width(dense.size(-1)) {}
  Element* operator[](int64_t row) const { return data + row * width; }

  at::Tensor dense;
  Element* data;
  int64_t width;
};

at::Tensor new_like(const at::Tensor& tensor) {
  return at::empty(tensor.sizes(), tensor.options());
}

at::Tensor rms_norm_on_cpu(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                           at::ScalarType dtype) {
  return TESSERA_FOR_FLOATS(input, [&] {
    const Rows<scalar_t> results(new_like(input));
    const Rows<scalar_t> inputs(input);
    const Rows<scalar_t> weights(weight);
    for_each_row<scalar_t>(count_rows(input), [&](int64_t row) TESSERA_INLINED {
      normalize_row(results[row], inputs[row], weights[0], inputs.width, epsilon);
    });
    return results.dense.to(dtype);
  });
}

TensorPair rms_norm_backward_on_cpu(const at::Tensor& gradient, const at::Tensor& input,
                                    const at::Tensor& weight, double epsilon) {
  return TESSERA_FOR_FLOATS(input, [&] {
    using Wide = at::opmath_type<scalar_t>;
    const Rows<scalar_t> results(new_like(input));
    const Rows<Wide> totals(at::zeros({count_blocks(count_rows(input)), input.size(-1)},
                                      c10::CppTypeToScalarType<Wide>::value));
    const Rows<scalar_t> gradients(gradient.to(input.scalar_type()));
    const Rows<scalar_t> inputs(input);
    const Rows<scalar_t> weights(weight);
    for_each_row<scalar_t>(count_rows(input), [&](int64_t row) TESSERA_INLINED {
      normalize_row_backward(results[row], totals[row / kRowsPerBlock], gradients[row], inputs[row],
                             weights[0], inputs.width, epsilon);
    });
    return TensorPair(results.dense, totals.dense.sum(0).to(weight.scalar_type()));
  });
}

TensorPair swiglu_backward_on_cpu(const at::Tensor& gradient, const at::Tensor& gate,
                                  const at::Tensor& up) {
  return TESSERA_FOR_FLOATS(gate, [&] {
    using Wide = at::opmath_type<scalar_t>;
    const Rows<scalar_t> gates(gate);
    const Rows<Wide> of_gates(gates.dense.to(c10::CppTypeToScalarType<Wide>::value).sigmoid());
    const Rows<scalar_t> of_ups(new_like(gate));
    const Rows<scalar_t> gradients(gradient);
    const Rows<scalar_t> ups(up);
    for_each_row<scalar_t>(count_rows(gate), [&](int64_t row) TESSERA_INLINED {
      gate_row_backward(of_gates[row], of_ups[row], gradients[row], gates[row], ups[row],
                        gates.width);
    });
    return TensorPair(of_gates.dense.to(gate.scalar_type()), of_ups.dense);
  });
}

at::Tensor rotate_on_cpu(const at::Tensor& heads, const at::Tensor& cosines,
                         const at::Tensor& sines, bool is_inverse) {
  return TESSERA_FOR_FLOATS(heads, [&] {
    using Wide = at::opmath_type<scalar_t>;
    const auto wide = c10::CppTypeToScalarType<Wide>::value;
    const Rows<scalar_t> results(new_like(heads));
    const Rows<scalar_t> inputs(heads);
    const Rows<Wide> cosine_rows(cosines.to(wide));
    const Rows<Wide> sine_rows((is_inverse ? -sines : sines).to(wide));
    const int64_t positions = count_rows(cosines);
    const int64_t count = heads.size(2);
    for_each_row<scalar_t>(heads.size(0) * heads.size(1), [&](int64_t token) TESSERA_INLINED {
      const int64_t position = token % positions;
      for (int64_t row = token * count; row < (token + 1) * count; ++row) {
        rotate_head(results[row], inputs[row], cosine_rows[position], sine_rows[position],
                    cosine_rows.width, inputs.width);
      }
    });
    return results.dense;
  });
}

bool has_angles_on_cpu(const at::Tensor& /*heads*/, const at::Tensor& cosines,
                       const at::Tensor& sines, bool /*is_inverse*/) {
  return cosines.is_cpu() && sines.is_cpu();
}

}  // namespace

void add_cpu_fused_ops(KernelTable& table) {
  table.rms_norm.add(at::kCPU, {rms_norm_on_cpu});
  table.rms_norm_backward.add(at::kCPU, {rms_norm_backward_on_cpu});
  table.swiglu_backward.add(at::kCPU, {swiglu_backward_on_cpu});
  table.rotate.add(at::kCPU, {rotate_on_cpu, has_angles_on_cpu});
}

}  // namespace tessera::detail
