// The host's side of each kernel: it allocates the results and fills in a body.

#include <ATen/ATen.h>

#include <tessera/runtime/kernels/cuda/kernels.h>
#include <tessera/runtime/support/values.h>

#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace tessera::detail::gpu {
namespace {

using Input = const at::Tensor&;

Launcher installed_launcher;

/// About as many threads as a large GPU runs at once.
constexpr int64_t kResidentLanes = 1 << 18;

bool has_format(at::ScalarType dtype) {
  return dtype == at::kFloat || is_half_precision(dtype);
}

/// Whether a body can read all of these that are defined.
bool are_readable(std::initializer_list<at::Tensor> tensors) {
  return std::ranges::all_of(tensors, [&](Input tensor) {
    return !tensor.defined() ||
           (has_format(tensor.scalar_type()) && tensor.device() == tensors.begin()->device());
  });
}

int64_t width_of(Input tensor) {
  return tensor.dim() == 0 ? 1 : tensor.size(-1);
}

int64_t rows_in(Input tensor) {
  return tensor.dim() == 0 ? 1 : c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
}

at::Tensor result_like(Input tensor, std::optional<at::ScalarType> dtype = std::nullopt) {
  return at::empty(tensor.sizes(), tensor.options().dtype(dtype.value_or(tensor.scalar_type())));
}

/// One warp is enough for a short row, such as a head.
RowGrid grid_for(Input tensor) {
  return {rows_in(tensor), std::min(rows_in(tensor), kMostBlocks),
          width_of(tensor) <= 512 ? RowGrid::kFewLanes : RowGrid::kManyLanes};
}

/// Describes tensors to a body, and holds any copies that this takes until the body is launched.
/// An undefined tensor becomes one that does not exist.
class Operands {
 public:
  explicit Operands(c10::Device device) : device_(device) {}

  Values values(Input tensor) {
    if (!tensor.defined()) {
      return {};
    }
    const auto dtype = tensor.scalar_type();
    return {installed_launcher.address_of(held_.emplace_back(tensor)),
            dtype == at::kFloat      ? Format::Float
            : dtype == at::kBFloat16 ? Format::BFloat16
            : dtype == at::kHalf     ? Format::Half
                                     : Format::Bool};
  }

  /// A contiguous tensor is never copied, so results are passed this way too.
  Rows rows(Input tensor) {
    if (!tensor.defined()) {
      return {};
    }
    auto matrix = materialized(tensor).reshape({rows_in(tensor), width_of(tensor)});
    matrix = matrix.stride(1) == 1 ? matrix : matrix.contiguous();
    return {values(matrix), matrix.size(0), matrix.size(1), matrix.stride(0)};
  }

  template <typename Element>
  Element* dense(Input tensor) {
    return static_cast<Element*>(
        installed_launcher.address_of(held_.emplace_back(materialized(tensor).contiguous())));
  }

  void launch(const AnyBody& body) const { installed_launcher.launch(device_, body); }

 private:
  c10::Device device_;
  Tensors held_;
};

/// `branch` may be undefined, and then so is the sum.
TensorPair add_and_normalize(Input input, Input branch, Input weight, double epsilon,
                             at::ScalarType dtype) {
  const auto sum = branch.defined() ? result_like(input) : at::Tensor();
  const auto output = result_like(input, dtype);
  Operands call(input.device());
  call.launch(NormBody{grid_for(input), call.rows(input), call.rows(branch), call.rows(weight),
                       call.rows(sum), call.rows(output), static_cast<float>(epsilon)});
  return {sum, output};
}

at::Tensor normalize(Input input, Input weight, double epsilon, at::ScalarType dtype) {
  return std::get<1>(add_and_normalize(input, {}, weight, epsilon, dtype));
}

TensorTriple add_and_normalize_backward(Input gradient, Input bypass, Input input, Input weight,
                                        double epsilon, at::ScalarType branch_dtype) {
  auto grid = grid_for(input);
  // Each block has a row of partial sums, which should stay in the GPU's cache.
  grid.blocks = std::min(grid.blocks, kResidentLanes / grid.lanes);
  const auto of_input = result_like(input);
  const auto of_branch =
      branch_dtype != input.scalar_type() ? result_like(input, branch_dtype) : at::Tensor();
  const auto parts = at::empty({grid.blocks, width_of(input)}, input.options().dtype(at::kFloat));
  Operands call(input.device());
  call.launch(NormBackwardBody{grid, call.rows(gradient), call.rows(bypass), call.rows(input),
                               call.rows(weight), call.rows(of_input), call.rows(of_branch),
                               call.rows(parts), static_cast<float>(epsilon)});
  return {of_input, parts.sum(0).to(weight.scalar_type()), of_branch};
}

TensorPair normalize_backward(Input gradient, Input input, Input weight, double epsilon) {
  const auto results =
      add_and_normalize_backward(gradient, {}, input, weight, epsilon, input.scalar_type());
  return {std::get<0>(results), std::get<1>(results)};
}

at::Tensor apply_gate(Input gate, Input up) {
  auto output = result_like(gate);
  Operands call(gate.device());
  call.launch(SwiGluBody{call.rows(gate), call.rows(up), call.rows(output)});
  return output;
}

TensorPair apply_gate_backward(Input gradient, Input gate, Input up) {
  const auto of_gate = result_like(gate);
  const auto of_up = result_like(up);
  Operands call(gate.device());
  call.launch(SwiGluBackwardBody{call.rows(gradient), call.rows(gate), call.rows(up),
                                 call.rows(of_gate), call.rows(of_up)});
  return {of_gate, of_up};
}

at::Tensor turn(Input heads, Input cosines, Input sines, bool is_inverse) {
  const auto input = materialized(heads.stride(3) == 1 ? heads : heads.contiguous());
  auto output = result_like(heads);
  Operands call(heads.device());
  call.launch(RotateBody{call.values(input), input.stride(0), input.stride(1), input.stride(2),
                         input.size(1), input.size(2), call.rows(cosines), call.rows(sines),
                         call.rows(output), is_inverse ? -1.F : 1.F});
  return output;
}

at::Tensor measure_logits(Input logits, bool needs_sums) {
  auto statistics = at::empty({3, logits.size(0)}, logits.options().dtype(at::kFloat));
  Operands call(logits.device());
  call.launch(LogitStatisticsBody{grid_for(logits), call.rows(logits),
                                  call.dense<float>(statistics), needs_sums});
  return statistics;
}

at::Tensor differentiate_logits(const LogitGradient& terms) {
  auto output = result_like(terms.logits);
  Operands call(output.device());
  const auto column = [&](Input values) { return call.dense<float>(values.to(at::kFloat)); };
  call.launch(LogitGradientBody{call.rows(terms.logits), column(terms.top), column(terms.scales),
                                column(terms.upstream), static_cast<float>(terms.smoothing_share),
                                call.dense<int64_t>(terms.columns), column(terms.at_targets),
                                call.rows(output)});
  return output;
}

void take_adam_step(const AdamStep& step) {
  const auto narrow = [](double number) { return static_cast<float>(number); };
  const auto floats = [](Input tensor) {
    return tensor.defined() ? static_cast<float*>(installed_launcher.address_of(tensor)) : nullptr;
  };
  AdamBody body{.gradient_factor = floats(step.gradient_factor),
                .rate = narrow(step.rate),
                .log_beta1 = narrow(std::log(step.beta1)),
                .log_beta2 = narrow(std::log(step.beta2)),
                .beta2 = narrow(step.beta2),
                .average_share = narrow(1 - step.beta1),
                .square_share = narrow(1 - step.beta2),
                .epsilon = narrow(step.epsilon),
                .gradient_decay = step.decouples_decay ? 0 : narrow(step.decay),
                .parameter_decay = step.decouples_decay ? narrow(step.rate * step.decay) : 0};
  Operands call(step.parameters[0].device());
  for (size_t index = 0; index < step.parameters.size(); ++index) {
    body.entries[body.count] = {floats(step.parameters[index]), floats(step.gradients[index]),
                                floats(step.averages[index]),   floats(step.squares[index]),
                                floats(step.steps[index]),      call.values(step.copies[index]),
                                step.parameters[index].numel(), body.items()};
    if (++body.count == AdamBody::kMostTensors || index + 1 == step.parameters.size()) {
      call.launch(body);
      body.count = 0;
    }
  }
}

bool suits_adam(const AdamStep& step) {
  const auto is_plain_float = [&](Input tensor) {
    return tensor.scalar_type() == at::kFloat && tensor.device() == step.parameters[0].device() &&
           !tensor.is_neg() && !tensor._is_zerotensor();
  };
  const auto are_floats = [&](const Tensors* list) {
    return std::ranges::all_of(*list, is_plain_float);
  };
  return !step.parameters.empty() &&
         std::ranges::all_of(std::array{&step.parameters, &step.gradients, &step.averages,
                                        &step.squares, &step.steps},
                             are_floats);
}

bool fits_field(const Region& region) {
  size_t runs = 0;
  for (const auto& intervals : region) {
    runs += intervals.size();
  }
  return region.size() <= Field::kMostDims && runs <= Field::kMostRuns;
}

Field field_of(const Region& region, const Sizes& sizes, uint64_t key, int64_t offset) {
  if (region.empty()) {
    return field_of(whole_region({1}), {1}, key, offset);
  }
  Field field{.ndim = static_cast<int>(region.size()), .key = key, .offset = offset};
  int runs = 0;
  for (size_t dim = 0; dim < region.size(); ++dim) {
    field.dims[dim] = {count(region[dim]), product(sizes, dim + 1), runs};
    int64_t position = 0;
    for (const auto& interval : region[dim]) {
      field.runs[runs++] = {position + interval.length(), interval.begin - position};
      position += interval.length();
    }
  }
  return field;
}

void fill(Input shard, const Region& region, const Sizes& sizes, uint64_t key, int64_t offset,
          const Quantile& quantile) {
  using enum Formula::Kind;
  const auto values = shard.is_contiguous() && !shard.is_neg() ? shard : result_like(shard);
  const auto field = field_of(region, sizes, key, offset);
  const auto formula = quantile.formula.value();
  Operands call(shard.device());
  const auto output = call.rows(values);
  call.launch(formula.kind == Uniform  ? AnyBody(FillBody<Uniform>{field, formula, output})
              : formula.kind == Normal ? AnyBody(FillBody<Normal>{field, formula, output})
                                       : AnyBody(FillBody<Bernoulli>{field, formula, output}));
  if (!values.is_same(shard)) {
    shard.copy_(values);
  }
}

bool suits_fill(Input shard, const Region& region, const Sizes& /*sizes*/, uint64_t /*key*/,
                int64_t /*offset*/, const Quantile& quantile) {
  return quantile.formula && fits_field(region) &&
         (has_format(shard.scalar_type()) || shard.scalar_type() == at::kBool);
}

TensorPair drop(Input shard, const Region& region, const Sizes& sizes, uint64_t key, int64_t offset,
                double keep) {
  const auto output = result_like(shard);
  const auto mask = result_like(shard, at::kBool);
  Operands call(shard.device());
  call.launch(DropoutBody{field_of(region, sizes, key, offset), keep,
                          static_cast<float>(keep > 0 ? 1 / keep : 0), call.rows(shard),
                          call.rows(output), call.rows(mask)});
  return {output, mask};
}

/// Suits a call whose tensors a body can read, and whose dtypes it can write.
template <typename... Arguments>
bool suits_formats(Input first, Arguments... rest) {
  const auto suits = [&]<typename Argument>(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, at::Tensor>) {
      return are_readable({first, argument});
    } else if constexpr (std::is_same_v<Argument, at::ScalarType>) {
      return has_format(argument);
    } else if constexpr (std::is_same_v<Argument, Region>) {
      return fits_field(argument);
    } else {
      return true;
    }
  };
  return suits(first) && (suits(rest) && ...);
}

template <typename Result, typename... Arguments>
void add_for_formats(KernelRow<Result(Input, Arguments...)>& row,
                     Result (*kernel)(Input, Arguments...)) {
  row.add(at::kCUDA, {kernel, suits_formats<Arguments...>});
}

}  // namespace

void add_kernels(KernelTable& table, Launcher launcher) {
  installed_launcher = launcher;
  add_for_formats(table.rms_norm, normalize);
  add_for_formats(table.rms_norm_backward, normalize_backward);
  add_for_formats(table.add_rms_norm, add_and_normalize);
  add_for_formats(table.add_rms_norm_backward, add_and_normalize_backward);
  add_for_formats(table.swiglu, apply_gate);
  add_for_formats(table.swiglu_backward, apply_gate_backward);
  add_for_formats(table.rotate, turn);
  add_for_formats(table.logit_statistics, measure_logits);
  add_for_formats(table.dropout, drop);
  table.logit_gradient.add(at::kCUDA, {differentiate_logits, [](const LogitGradient& terms) {
                                         return are_readable({terms.logits, terms.scales});
                                       }});
  table.fill_random.add(at::kCUDA, {fill, suits_fill});
  table.adam.add(at::kCUDA, {take_adam_step, suits_adam});
}

void add_kernels_if_built([[maybe_unused]] KernelTable& table) {
#ifdef USE_C10D_NCCL
  add_kernels(table, {[](Input tensor) { return const_cast<void*>(tensor.const_data_ptr()); },
                      [](c10::Device device, const AnyBody& body) {
                        const c10::cuda::CUDAGuard guard(device);
                        launch_on_stream(body, c10::cuda::getCurrentCUDAStream().stream());
                        C10_CUDA_KERNEL_LAUNCH_CHECK();
                      }});
#endif
}

}  // namespace tessera::detail::gpu
