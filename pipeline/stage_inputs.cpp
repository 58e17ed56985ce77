#include <tessera/pipeline/stage_inputs.h>
#include <tessera/plans/recompute/module_snapshot.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

bool are_views_of_one(const at::Tensor& left, const at::Tensor& right) {
  return left.defined() && right.defined() && left.has_storage() && right.has_storage() &&
         left.is_alias_of(right);
}

}  // namespace

Tensors tensors_in(const Parcels& parcels) {
  Tensors tensors;
  for (const auto& parcel : parcels) {
    tensors.push_back(parcel.same_as < 0 ? parcel.tensor : parcels[parcel.same_as].tensor);
  }
  return tensors;
}

StageInputs::StageInputs(const Parcels& received, Tensors& tensors) {
  auto copies = received;
  for (size_t index = 0; index < copies.size(); ++index) {
    auto& tensor = copies[index].tensor;
    // A tensor that is made in inference mode would not count the writes to it.
    std::optional<c10::InferenceMode> counts_writes;
    if (copies[index].shares_memory && c10::InferenceMode::is_enabled()) {
      counts_writes.emplace(/*enabled=*/false);
    }
    tensor = tensor.defined() ? tensor.clone() : tensor;
    if (copies[index].shares_memory) {
      views_.push_back({index, tensor, version_of(tensor)});
    }
  }
  tensors = tensors_in(copies);
}

void StageInputs::refuse_lost_writes(const std::string& segment) const {
  for (const auto& [index, tensor, version] : views_) {
    TESSERA_CHECK(version_of(tensor) == version,
                  "Pipeline: the stage that begins at \"{}\" writes to its tensor {}, which shared "
                  "memory with another before it was sent. That one would miss the write. Clone "
                  "the tensor in the segment that makes it, or compute out of place.",
                  segment, index);
  }
}

/// Two views arrive as separate copies. If this stage passes them on, they must still count as
/// sharing memory in the next.
bool StageInputs::shares_memory(const at::Tensor& left, const at::Tensor& right) const {
  const auto came_as_view = [&](const at::Tensor& tensor) {
    return std::ranges::any_of(
        views_, [&](const View& view) { return are_views_of_one(view.tensor, tensor); });
  };
  return are_views_of_one(left, right) || (came_as_view(left) && came_as_view(right));
}

Parcels StageInputs::pack(const Tensors& outputs) const {
  Parcels parcels(outputs.size());
  for (size_t index = 0; index < outputs.size(); ++index) {
    const auto& output = outputs[index];
    if (!output.defined()) {
      continue;
    }
    auto& parcel = parcels[index];
    const auto is_output = [&](const at::Tensor& other) { return other.is_same(output); };
    if (const size_t first = std::ranges::find_if(outputs, is_output) - outputs.begin();
        first < index) {
      parcel.same_as = static_cast<int64_t>(first);
      continue;
    }
    parcel.tensor = output;
    // Under recompute the first pass records no graph, so assume that any floating or complex
    // tensor will need a gradient.
    parcel.wants_gradient = at::GradMode::is_enabled()
                                ? output.requires_grad()
                                : output.is_floating_point() || output.is_complex();
    parcel.shares_memory = std::ranges::any_of(outputs, [&](const at::Tensor& other) {
      return !is_output(other) && shares_memory(output, other);
    });
  }
  return parcels;
}

}  // namespace tessera::detail
