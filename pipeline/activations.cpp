#include <ATen/ATen.h>

#include <tessera/pipeline/activations.h>
#include <tessera/pipeline/micro_batch.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

Activations::Activations(Batch batch) {
  const auto sized = std::ranges::find_if(
      batch, [](const auto& field) { return field.second.defined() && field.second.dim() > 0; });
  const int64_t rows = sized != batch.end() ? sized->second.size(0) : 0;
  micro_batch_ = std::make_shared<detail::MicroBatch>(std::move(batch), rows, nullptr);
  if (auto inputs = optional_field("inputs"); inputs.defined()) {
    tensors.push_back(std::move(inputs));
  }
}

Activations::Activations(std::shared_ptr<detail::MicroBatch> micro_batch)
    : micro_batch_(std::move(micro_batch)) {}

at::Tensor Activations::field(const std::string& name) const {
  auto found = optional_field(name);
  TESSERA_CHECK(found.defined(), "Activations: the batch has no field \"{}\". It has {}.", name,
                detail::describe_fields(micro_batch_->whole()));
  return found;
}

at::Tensor Activations::optional_field(const std::string& name) const {
  return inputs_.defined() && name == "inputs" ? inputs_ : micro_batch_->field(name);
}

int64_t Activations::whole_batch_rows() const {
  return micro_batch_->whole_rows();
}

void Activations::add_loss(const at::Tensor& term) {
  TESSERA_CHECK(term.defined() && term.dim() == 0,
                "add_loss: the term must be one number, but has shape {}. Sum it first.",
                detail::shape_of(term));
  micro_batch_->losses.push_back(term);
}

at::Tensor Activations::added_loss() const {
  TESSERA_CHECK(!micro_batch_->is_in_pipeline(),
                "added_loss: a stage of a pipeline sees only its own terms. The loss that the "
                "pipeline returns includes them all.");
  at::Tensor sum;
  for (const auto& term : micro_batch_->losses) {
    sum = sum.defined() ? sum + term : term;
  }
  return sum;
}

}  // namespace tessera
