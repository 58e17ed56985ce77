#include <tessera/dtensor/extension.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/scoped_value.h>
#include <tessera/runtime/support/tensors.h>
#include <tessera/runtime/support/text.h>
#include <tessera/runtime/support/values.h>
#include <tessera/training/muon.h>

// Elementwise work uses only ops that round once. A fused multiply-add rounds differently in a
// kernel's vector loop and in its tail, and where the tail begins depends on the shard.
namespace tessera::optim {

using namespace detail;

namespace {

constexpr int64_t kMatricesPerOwner = 4;
constexpr std::array<std::array<double, 3>, 5> kNewtonSchulz{{{4.0848, -6.8946, 2.9270},
                                                              {3.9505, -6.3029, 2.6377},
                                                              {3.7418, -5.5913, 2.3037},
                                                              {2.8769, -3.1427, 1.2046},
                                                              {2.8366, -3.0525, 1.2012}}};

/// The product of two bf16 matrices. Most processors are far faster at the same in fp32.
at::Tensor times(const at::Tensor& left, const at::Tensor& right) {
  return left.is_cpu() ? left.to(at::kFloat).mm(right.to(at::kFloat)).to(at::kBFloat16)
                       : left.mm(right);
}

at::Tensor orthogonalize(const at::Tensor& whole) {
  if (whole.numel() == 0) {
    return whole;
  }
  const auto matrix = whole.flatten(1).contiguous();
  const bool is_tall = matrix.size(0) > matrix.size(1);
  auto wide = is_tall ? matrix.t() : matrix;
  wide = wide / (wide.norm() + 1e-7);
  for (const auto& [linear, cubic, quintic] : kNewtonSchulz) {
    const auto gram = times(wide, wide.t());
    wide = wide * linear + times(gram * cubic + times(gram, gram) * quintic, wide);
  }
  return (is_tall ? wide.t() : wide).reshape(whole.sizes());
}

/// Whether the parameter is a mixture's stack, in which each expert is a matrix of its own.
bool is_expert_stack(const std::string& name, const at::Tensor& parameter) {
  const auto parts = split(name, '.');
  return parameter.dim() == 3 && parts.size() > 1 && parts[parts.size() - 2] == "experts";
}

at::Tensor orthogonalize_each(const at::Tensor& stack) {
  auto result = at::empty_like(stack);
  for (int64_t expert = 0; expert < stack.size(0); ++expert) {
    result[expert].copy_(orthogonalize(stack[expert]));
  }
  return result;
}

double cost_of(const at::Tensor& matrix) {
  const int64_t columns = matrix.numel() / std::max<int64_t>(matrix.size(0), 1);
  return static_cast<double>(matrix.numel()) *
         static_cast<double>(std::min(matrix.size(0), columns));
}

}  // namespace

Muon::Muon(const torch::nn::Module& module, MuonOptions options)
    : Optimizer(module, options.lr, options.weight_decay), options_(std::move(options)) {}

bool Muon::is_matrix(const Slot& slot) const {
  const auto parts = split(slot.name, '.');
  return slot.parameter.dim() >= 2 &&
         std::ranges::find_first_of(parts, options_.adamw_names) == parts.end();
}

std::vector<std::string> Muon::state_kinds(const Slot& slot) const {
  return is_matrix(slot) ? std::vector<std::string>{"momentum"}
                         : std::vector<std::string>{"exp_avg", "exp_avg_sq", "step"};
}

void Muon::update_by_adamw(Slot& slot) const {
  // In fp16, `eps` and the square of a small gradient would be zero.
  const Tensors stored{local_values(slot.parameter), local_values(slot.state["exp_avg"]),
                       local_values(slot.state["exp_avg_sq"])};
  const auto parameter = widened(stored[0]);
  const auto average = widened(stored[1]);
  const auto square = widened(stored[2]);
  const auto gradient = widened(local_values(slot.gradient));
  const auto step = slot.state["step"].add_(1).to(at::kDouble);
  average.mul_(options_.beta1).add_(gradient * (1 - options_.beta1));
  square.mul_(options_.beta2).add_(gradient * gradient * (1 - options_.beta2));
  const auto spread = (square / (1 - at::pow(options_.beta2, step))).sqrt_().add_(options_.eps);
  parameter.mul_(1 - rate_of(slot) * slot.weight_decay)
      .sub_(average / spread * (rate_of(slot) / (1 - at::pow(options_.beta1, step))));
  stored[0].copy_(parameter);
  stored[1].copy_(average);
  stored[2].copy_(square);
}

at::Tensor Muon::direction(Slot& slot) const {
  const auto gradient = local_values(slot.gradient);
  const auto momentum = local_values(slot.state["momentum"]).mul_(options_.momentum).add_(gradient);
  return (options_.nesterov ? gradient + momentum * options_.momentum : momentum).to(at::kBFloat16);
}

void Muon::apply(const Slot& slot, const at::Tensor& orthogonal) const {
  const auto& parameter = slot.parameter;
  const int64_t longest =
      is_expert_stack(slot.name, parameter)
          ? std::max(parameter.size(1), parameter.size(2))
          : std::max(parameter.size(0),
                     parameter.numel() / std::max<int64_t>(parameter.size(0), 1));
  const double rate = 0.2 * std::sqrt(static_cast<double>(longest)) * rate_of(slot);
  local_values(parameter)
      .mul_(1 - rate_of(slot) * slot.weight_decay)
      .sub_(orthogonal.to(parameter.scalar_type()) * rate);
}

void Muon::update(const std::vector<Slot*>& slots) {
  const ScopedValue<std::string_view> op(Recording::op, "Muon");
  std::map<std::pair<uint64_t, AxisMask>, std::vector<Slot*>> by_group;
  for (auto* slot : slots) {
    const AxisMask axes = sharded_axes(slot->parameter);
    if (!is_matrix(*slot)) {
      update_by_adamw(*slot);
    } else if (is_expert_stack(slot->name, slot->parameter)) {
      const auto own = direction(*slot);
      apply(*slot, axes == 0 ? orthogonalize_each(own)
                             : map_on_owners({slot->parameter}, {own}, orthogonalize_each,
                                             /*by_slices=*/true)[0]);
    } else if (axes == 0) {
      apply(*slot, orthogonalize(direction(*slot)));
    } else {
      by_group[{grid_holding(slot->parameter)->id, axes}].push_back(slot);
    }
  }
  for (auto& [key, group] : by_group) {
    // Sorted by cost, so that the ranks that orthogonalise a batch of matrices finish together.
    std::ranges::stable_sort(group, std::greater(),
                             [](const Slot* slot) { return cost_of(slot->parameter); });
    const size_t chunk =
        kMatricesPerOwner * grid_holding(group[0]->parameter)->line(key.second).group->size();
    for (size_t first = 0; first < group.size(); first += chunk) {
      const auto batch = std::span(group).subspan(first, std::min(chunk, group.size() - first));
      Tensors matrices;
      Tensors directions;
      for (auto* slot : batch) {
        matrices.push_back(slot->parameter);
        directions.push_back(direction(*slot));
      }
      const auto results = map_on_owners(matrices, directions, orthogonalize);
      for (size_t index = 0; index < batch.size(); ++index) {
        apply(*batch[index], results[index]);
      }
    }
  }
}

}  // namespace tessera::optim
