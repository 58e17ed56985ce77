#include <ranges>

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/pipeline/captured_parameters.h>
#include <tessera/pipeline/stage_shares.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// One rank's account of a captured tensor in one segment, as numbers that can be sent.
struct Use {
  int64_t segment;
  /// The tensor's index among those that the segment has captured.
  int64_t place;
  /// The tensor's index on that rank.
  int64_t tensor;
  int64_t values;
  int64_t elements;
  int64_t dtype;
  int64_t has_gradient;
};

constexpr size_t kNumbersInUse = sizeof(Use) / sizeof(int64_t);

/// A segment, and the index of a tensor among those that it has captured.
using Site = std::pair<int64_t, int64_t>;
/// For each site, the ranks that have run it.
using Uses = std::map<Site, std::map<int64_t, Use>>;

Uses share_uses(Group& everyone, const std::vector<Use>& own) {
  const auto counts = everyone.share({std::ssize(own)});
  Sizes numbers(std::ranges::max(counts)[0] * kNumbersInUse);
  std::ranges::copy(std::as_bytes(std::span(own)),
                    std::as_writable_bytes(std::span(numbers)).begin());
  const auto all = everyone.share(numbers);
  Uses uses;
  for (int64_t rank = 0; rank < everyone.size(); ++rank) {
    for (int64_t index = 0; index < counts[rank][0]; ++index) {
      Use use{};
      std::memcpy(&use, &all[rank][index * kNumbersInUse], sizeof(use));
      auto& by_rank = uses[{use.segment, use.place}];
      TESSERA_CHECK(by_rank.empty() || by_rank.begin()->second.values == use.values,
                    "Pipeline: a trained tensor outside the model, which segment {} uses, on rank "
                    "{} differs from that on rank {}. Make it alike on all ranks, or register it "
                    "in the model.",
                    use.segment, rank, by_rank.begin()->first);
      by_rank[rank] = use;
    }
  }
  return uses;
}

/// Only a rank that has run both sites can tell one tensor from two with equal values.
bool are_one_tensor(const Uses::value_type& left, const Uses::value_type& right) {
  if (left.second.begin()->second.values != right.second.begin()->second.values) {
    return false;
  }
  for (const auto& [rank, use] : left.second) {
    if (const auto other = right.second.find(rank); other != right.second.end()) {
      return use.tensor == other->second.tensor;
    }
  }
  fail(
      "Pipeline: segments {} and {} use trained tensors outside the model that may be one and the "
      "same, and no rank runs both. Register them as parameters of the model.",
      left.first.first, right.first.first);
}

/// For each tensor, its use on each rank that has one.
std::vector<std::map<int64_t, Use>> by_tensor(const Uses& uses) {
  std::vector<const Uses::value_type*> firsts;
  std::vector<std::map<int64_t, Use>> tensors;
  for (const auto& site : uses) {
    const size_t index =
        std::ranges::find_if(firsts, [&](auto* first) { return are_one_tensor(*first, site); }) -
        firsts.begin();
    if (index == firsts.size()) {
      firsts.push_back(&site);
      tensors.emplace_back();
    }
    tensors[index].insert(site.second.begin(), site.second.end());
  }
  return tensors;
}

at::Tensor laid_out_as(const at::Tensor& whole, const at::Tensor& parameter) {
  const auto* state = state_of(parameter);
  const auto gradient = whole.view(parameter.sizes()).to(parameter.device());
  return state != nullptr ? conform(gradient, state->spec, "pipeline") : gradient;
}

}  // namespace

CapturedParameters::~CapturedParameters() {
  for (const auto& captured : captured_) {
    if (const at::Tensor tensor(captured.tensor.lock()); tensor.defined()) {
      tensor.mutable_grad() = captured.earlier_gradient;
    }
  }
}

void CapturedParameters::find(size_t segment, const at::Tensor& output, Visited& visited) {
  std::vector<torch::autograd::Node*> pending;
  if (output.defined() && output.requires_grad()) {
    visited.roots.push_back(torch::autograd::impl::gradient_edge(output));
    pending.push_back(visited.roots.back().function.get());
  }
  while (!pending.empty()) {
    auto* node = pending.back();
    pending.pop_back();
    if (node == nullptr || visited.nodes.contains(node)) {
      continue;
    }
    has_earlier_graph_ |= node->sequence_nr() < first_node_;
    for (const auto& edge : node->next_edges()) {
      pending.push_back(edge.function.get());
    }
    const auto* leaf =
        node->next_edges().empty() ? dynamic_cast<torch::autograd::AccumulateGrad*>(node) : nullptr;
    if (leaf == nullptr || is_known_(leaf->variable)) {
      visited.nodes.insert(node);
      continue;
    }
    const auto& tensor = leaf->variable;
    auto found =
        std::ranges::find(captured_, tensor.unsafeGetTensorImpl(),
                          [](const Captured& known) { return known.tensor._unsafe_get_target(); });
    if (found == captured_.end()) {
      found = captured_.insert(
          found, {WeakTensor(tensor.getIntrusivePtr()), std::exchange(tensor.mutable_grad(), {})});
    }
    found->segments.insert(segment);
  }
}

bool CapturedParameters::is_empty() const {
  return std::ranges::all_of(captured_, &WeakTensor::expired, &Captured::tensor);
}

void CapturedParameters::sum_gradients(const DeviceMesh& mesh) {
  const at::NoGradGuard no_grad;
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  const auto& world = mesh.world();
  std::erase_if(captured_, [](const Captured& captured) { return captured.tensor.expired(); });
  std::vector<Use> own;
  std::map<size_t, int64_t> places;
  for (int64_t index = 0; index < std::ssize(captured_); ++index) {
    const at::Tensor tensor(captured_[index].tensor.lock());
    const auto values = static_cast<int64_t>(fingerprint(full_tensor(tensor)));
    for (const size_t segment : captured_[index].segments) {
      own.push_back({static_cast<int64_t>(segment), places[segment]++, index, values,
                     tensor.numel(), static_cast<int64_t>(tensor.scalar_type()),
                     tensor.grad().defined() ? 1 : 0});
    }
  }
  for (const auto& by_rank : by_tensor(share_uses(everyone_in(world), own))) {
    if (std::ranges::none_of(by_rank | std::views::values, std::identity(), &Use::has_gradient)) {
      continue;
    }
    const auto& [first_rank, first] = *by_rank.begin();
    const auto here = by_rank.find(world.rank());
    auto* captured = here != by_rank.end() ? &captured_[here->second.tensor] : nullptr;
    const at::Tensor tensor =
        captured != nullptr ? at::Tensor(captured->tensor.lock()) : at::Tensor();
    const auto part =
        at::zeros({first.elements},
                  at::dtype(static_cast<at::ScalarType>(first.dtype)).device(world.device()));
    if (captured != nullptr && tensor.grad().defined()) {
      // Every rank of a mesh has that mesh's whole contribution, so only its first rank adds it.
      if (const auto gradient = full_tensor(tensor.grad()); mesh.local_rank() == 0) {
        part.copy_(gradient.flatten());
      }
    }
    const auto total = at::empty_like(part);
    everyone_in(world).all_reduce({.axis = "world"}, {part}, {total})();
    if (captured != nullptr) {
      auto& gradient = captured->earlier_gradient;
      const auto added = laid_out_as(total, tensor);
      gradient = gradient.defined() ? gradient.add_(added) : added;
      const bool is_counted = state_of(tensor) != nullptr
                                  ? grid_of(mesh).coordinates_of(first_rank).has_value()
                                  : first_rank == world.rank();
      set_stage_share(tensor, {world, is_counted, /*is_in_model=*/false});
    }
  }
}

}  // namespace tessera::detail
