#include <c10/util/ScopeExit.h>

#include <tessera/plans/module_snapshot.h>

namespace tessera::detail {
namespace {

bool is_statistic(const std::string& name) {
  return name == "running_mean" || name == "running_var" || name == "num_batches_tracked";
}

template <typename Values>
Values copied(Values values) {
  for (auto& statistic : values.statistics) {
    statistic = statistic.clone();
  }
  return values;
}

}  // namespace

ModuleSnapshot::ModuleSnapshot(torch::nn::Module& root)
    : modules_(root.modules()), parameters_(root.parameters()) {
  for (const auto& module : modules_) {
    for (const auto& buffer : module->named_buffers(/*recurse=*/false)) {
      if (is_statistic(buffer.key()) && buffer->defined() && !buffer->is_inference()) {
        statistics_.push_back(*buffer);
      }
    }
  }
  values_ = copied(read());
}

void ModuleSnapshot::repeat(const std::function<void()>& pass) const {
  const auto restore = c10::make_scope_exit([this, now = read()] { write(now); });
  write(copied(values_));
  pass();
}

ModuleSnapshot::Values ModuleSnapshot::read() const {
  Values values;
  for (const auto& module : modules_) {
    values.is_training.push_back(module->is_training());
  }
  for (const auto& parameter : parameters_) {
    values.requires_grad.push_back(parameter.requires_grad());
  }
  for (const auto& statistic : statistics_) {
    values.statistics.push_back(statistic.variable_data());
  }
  return values;
}

void ModuleSnapshot::write(const Values& values) const {
  // `train` reaches the children too, which come later in the list.
  for (size_t index = 0; index < modules_.size(); ++index) {
    if (modules_[index]->is_training() != values.is_training[index]) {
      modules_[index]->train(values.is_training[index]);
    }
  }
  for (size_t index = 0; index < parameters_.size(); ++index) {
    if (parameters_[index].requires_grad() != values.requires_grad[index]) {
      parameters_[index].set_requires_grad(values.requires_grad[index]);
    }
  }
  for (size_t index = 0; index < statistics_.size(); ++index) {
    statistics_[index].set_data(values.statistics[index]);
  }
}

}  // namespace tessera::detail
