#include <sstream>

#include <fmt/ranges.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <tessera/dtensor/dispatch/operand_checks.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/pipeline/holdings.h>
#include <tessera/pipeline/stage_shares.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/plans/hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

/// The mailbox label of a parameter or buffer. It is negative, since activations use those from 0.
int64_t label_of(size_t entry) {
  return -1 - static_cast<int64_t>(entry);
}

/// For the name of each module and tensor, the tensors that it covers.
std::map<std::string, Tensors> tensors_by_name(const torch::nn::Module& model) {
  std::map<std::string, Tensors> covered;
  const auto add = [&](std::string name, const at::Tensor& tensor) {
    for (size_t end = name.size(); tensor.defined() && end != std::string::npos;
         end = name.rfind('.')) {
      name.resize(end);
      covered[name].push_back(tensor);
    }
  };
  for (const auto& [name, module] : modules_by_name(model)) {
    covered.try_emplace(name);
    const auto prefix = name.empty() ? name : name + ".";
    for (const auto& own : {module->named_parameters(false), module->named_buffers(false)}) {
      for (const auto& item : own) {
        add(prefix + item.key(), *item);
      }
    }
    // A tied layer's weight is a parameter of another module.
    if (const auto* linear = module->as<torch::nn::Linear>()) {
      add(name, linear->weight);
    }
  }
  return covered;
}

/// A fingerprint of the tensor's values that is the same on any mesh. It is 0 for a deferred
/// tensor, whose values will follow from the seed.
int64_t values_of(const at::Tensor& tensor) {
  const auto* state = state_of(tensor);
  return state != nullptr && state->initializer
             ? 0
             : static_cast<int64_t>(fingerprint(full_tensor(tensor)) | 1);
}

/// The root module of a stage's parameters and buffers. It computes nothing, so `train` is passed
/// on to the model's own modules.
class Stage final : public torch::nn::Module {
 public:
  explicit Stage(const torch::nn::Module& model)
      : Module(model.name()),
        model_(std::const_pointer_cast<Module>(model.weak_from_this().lock())),
        parts_(model.children()) {}

  void train(bool on) override {
    Module::train(on);
    const auto model = model_.lock();
    for (const auto& module : model ? std::vector{model} : parts_) {
      module->train(on);
    }
  }

 private:
  /// Empty if no shared_ptr owns the model.
  std::weak_ptr<Module> model_;
  std::vector<std::shared_ptr<Module>> parts_;
};

/// The weight of a lookup that rescales the rows that it reads, if `module` is one.
template <typename Lookup>
at::Tensor rescaled_weight(const torch::nn::Module& module) {
  const auto* lookup = module.as<Lookup>();
  return lookup != nullptr && lookup->options.max_norm() ? lookup->weight : at::Tensor();
}

}  // namespace

Holdings::Holdings(const torch::nn::Module& model, const Chain& chain,
                   const std::vector<std::set<size_t>>& meshes_of_segments, Mailbox& mailbox)
    : mailbox_(mailbox), stage_(std::make_shared<Stage>(model)) {
  const auto add = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
    if (tensor.defined() &&
        indices_.emplace(tensor.unsafeGetTensorImpl(), entries_.size()).second) {
      entries_.push_back({name, tensor, is_parameter});
    }
  };
  for (const auto& [name, tensor] : distinct_parameters(model)) {
    add(name, tensor, true);
  }
  for (const auto& buffer : model.named_buffers()) {
    add(buffer.key(), *buffer, false);
  }
  const auto covered = tensors_by_name(model);
  for (size_t segment = 0; segment < chain.size(); ++segment) {
    for (const auto& name : chain[segment].modules) {
      TESSERA_CHECK(covered.contains(name), "Pipeline: {} has no module or parameter \"{}\".",
                    model.name(), name);
      for (const auto& tensor : covered.at(name)) {
        const auto& meshes = meshes_of_segments[segment];
        entries_[indices_.at(tensor.unsafeGetTensorImpl())].holders.insert(meshes.begin(),
                                                                           meshes.end());
      }
    }
  }
  for (auto& entry : entries_) {
    if (entry.holders.empty()) {
      // A Sequential runs all its layers, so a chain that leaves one out is another model.
      TESSERA_CHECK(
          model.as<torch::nn::Sequential>() == nullptr || entry.name.find('.') == std::string::npos,
          "Pipeline: {} is in no segment. Name it, or its module, in the one that uses it.",
          entry.name);
      for (size_t mesh = 0; mesh < mailbox_.meshes().size(); ++mesh) {
        entry.holders.insert(mesh);
      }
    }
    if (holds(entry)) {
      add_to_stage(entry);
    }
  }
  refuse_rescaled_copies(model);
  if (mailbox_.meshes().size() > 1 && !is_dry_run(mailbox_.mesh().world())) {
    compare_with_other_holders();
  }
  if (mailbox_.meshes().size() > 1) {
    announce_stage();
  }
}

void Holdings::announce_stage() {
  const auto& world = mailbox_.mesh().world();
  bool holds_all = true;
  for (const auto& entry : entries_) {
    if (entry.is_parameter) {
      set_stage_share(entry.tensor,
                      {world, is_first_holder(entry.tensor), true, entry.name, stage_});
      // Reset the history of writes: the holders have just checked that their values are equal.
      if (const auto* state = state_of(entry.tensor); state != nullptr && state->parameter) {
        state->parameter->history = 0;
      }
      holds_all &= holds(entry);
    }
  }
  if (!holds_all) {
    stage_marks_.push_back(mark_as_stage(grid_of(mailbox_.mesh())));
  }
  if (stage_->parameters().empty()) {
    stage_marks_.push_back(expect_empty_stage(world));
  }
}

void Holdings::refuse_rescaled_copies(const torch::nn::Module& model) const {
  for (const auto& [name, module] : modules_by_name(model)) {
    for (const auto& weight : {rescaled_weight<torch::nn::Embedding>(*module),
                               rescaled_weight<torch::nn::EmbeddingBag>(*module)}) {
      const auto index = indices_.find(weight.unsafeGetTensorImpl());
      TESSERA_CHECK(index == indices_.end() || entries_[index->second].holders.size() == 1,
                    "Pipeline: several meshes hold the weight of {}, and its max_norm would change "
                    "each copy differently. Keep it on one mesh, or drop max_norm.",
                    name);
    }
  }
}

void Holdings::add_to_stage(const Entry& entry) {
  auto module = stage_;
  size_t start = 0;
  for (size_t dot = 0; (dot = entry.name.find('.', start)) != std::string::npos; start = dot + 1) {
    auto& child = stage_parts_[entry.name.substr(0, dot)];
    if (!child) {
      child = module->register_module(entry.name.substr(start, dot - start),
                                      std::make_shared<torch::nn::Module>("Module"));
    }
    module = child;
  }
  const auto name = entry.name.substr(start);
  if (entry.is_parameter) {
    module->register_parameter(name, entry.tensor, entry.tensor.requires_grad());
  } else {
    module->register_buffer(name, entry.tensor);
  }
}

std::vector<size_t> Holdings::shared_entries() const {
  std::vector<size_t> shared;
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (const auto& entry = entries_[index];
        entry.is_parameter && entry.holders.size() > 1 && holds(entry)) {
      shared.push_back(index);
    }
  }
  return shared;
}

void Holdings::compare_with_other_holders() {
  const at::NoGradGuard no_grad;
  const auto& mesh = mailbox_.mesh();
  Sizes card;
  std::map<int64_t, int64_t> values;
  for (const auto index : shared_entries()) {
    const auto key = static_cast<int64_t>(index);
    card.insert(card.end(), {key, values[key] = values_of(entries_[index].tensor)});
    encode(state_of(entries_[index].tensor)->spec->layout, card);
  }
  const auto cards =
      everyone_in(mesh.world())
          .exchange("build a pipeline",
                    mesh.local_rank() == 0 ? fmt::format("{}", fmt::join(card, " ")) : "");
  for (size_t other = 0; other < mailbox_.meshes().size(); ++other) {
    const int64_t rank = grid_of(mailbox_.meshes()[other]).ranks[0];
    std::istringstream text(cards[rank]);
    const Sizes theirs{std::istream_iterator<int64_t>(text), {}};
    for (std::span<const int64_t> numbers(theirs); !numbers.empty();) {
      auto& entry = entries_.at(numbers[0]);
      const int64_t ours = values[numbers[0]];
      TESSERA_CHECK(ours == 0 || numbers[1] == 0 || ours == numbers[1],
                    "Pipeline: {} on rank {} differs from that on rank {}. Build the model with "
                    "one seed on all ranks.",
                    entry.name, rank, mesh.world().rank());
      numbers = numbers.subspan(2);
      entry.layouts.emplace(other, decode(numbers));
    }
  }
}

bool Holdings::is_first_holder(const at::Tensor& parameter) const {
  return *entries_[indices_.at(parameter.unsafeGetTensorImpl())].holders.begin() == mailbox_.own();
}

void Holdings::release_others() const {
  for (const auto& entry : entries_) {
    if (entry.is_parameter) {
      release(entry);
    }
  }
}

void Holdings::release(const Entry& entry) const {
  if (holds(entry)) {
    return;
  }
  const auto& mesh = mailbox_.meshes()[*entry.holders.begin()];
  const auto spec = make_spec(mesh, replicated_layout(mesh, entry.tensor.sizes()));
  const auto released = allocate(spec, entry.tensor.options());
  state_of(released)->parameter = std::make_shared<ParameterRecord>(entry.name, spec);
  entry.tensor.set_data(released);
  // A gradient from before the pipeline would never be cleared or clipped with the others.
  entry.tensor.mutable_grad().reset();
}

/// The mesh that sums a shared parameter's gradient. One holder does it, so that all get the same
/// bits, and the role rotates from parameter to parameter.
size_t Holdings::adder_of(size_t index) const {
  const auto& holders = entries_[index].holders;
  return *std::next(holders.begin(), static_cast<int64_t>(index % holders.size()));
}

std::map<size_t, Mailbox::Counts> Holdings::gradients_to_add() const {
  std::map<size_t, Mailbox::Counts> counts;
  for (const auto index : shared_entries()) {
    if (const size_t adder = adder_of(index); adder != mailbox_.own()) {
      ++counts[adder].sends;
      continue;
    }
    for (const size_t holder : entries_[index].holders) {
      if (holder != mailbox_.own()) {
        ++counts[holder].receives;
      }
    }
  }
  return counts;
}

std::set<size_t> Holdings::partners() const {
  std::set<size_t> meshes;
  for (const auto& [mesh, counts] : gradients_to_add()) {
    meshes.insert(mesh);
  }
  return meshes;
}

void Holdings::send_gradient(size_t index, size_t to) {
  const auto& entry = entries_[index];
  Parcel gradient{.tensor = entry.tensor.grad()};
  if (entry.layouts.contains(to)) {
    gradient.far_layout = entry.layouts.at(to);
  }
  mailbox_.send(to, label_of(index), {std::move(gradient)});
}

at::Tensor Holdings::receive_gradient(size_t index, size_t from) {
  const auto& parameter = entries_[index].tensor;
  const auto gradient = mailbox_.receive(from, label_of(index), {Parcel{parameter}})[0].tensor;
  return gradient.defined() ? wrap(state_of(gradient)->local, state_of(parameter)->spec) : gradient;
}

void Holdings::summing_gradients(const std::function<void()>& backward) {
  const auto shared = shared_entries();
  const auto gradient_of = [&](size_t index) -> auto& {
    return entries_[index].tensor.mutable_grad();
  };
  // Out of place, since a send may still be reading either.
  const auto sum = [](const at::Tensor& left, const at::Tensor& right) {
    return left.defined() && right.defined() ? left + right : left.defined() ? left : right;
  };
  // Set aside the gradients of earlier calls, which have been summed over the holders already.
  std::map<size_t, at::Tensor> earlier;
  for (const auto index : shared) {
    earlier[index] = std::exchange(gradient_of(index), {});
  }
  try {
    backward();
  } catch (...) {
    for (const auto index : shared) {
      gradient_of(index) = earlier[index];
    }
    throw;
  }

  const at::NoGradGuard no_grad;
  const size_t own = mailbox_.own();
  for (const auto index : shared) {
    if (adder_of(index) != own) {
      send_gradient(index, adder_of(index));
    }
  }
  const auto to_add = gradients_to_add();
  for (const auto& [partner, counts] : to_add) {
    mailbox_.exchange(partner, counts);
  }
  for (const auto index : shared) {
    auto others = adder_of(index) == own ? entries_[index].holders : std::set<size_t>();
    others.erase(own);
    for (const size_t other : others) {
      gradient_of(index) = sum(gradient_of(index), receive_gradient(index, other));
    }
    for (const size_t other : others) {
      send_gradient(index, other);
    }
  }
  for (const auto& [partner, counts] : to_add) {
    mailbox_.exchange(partner, {.sends = counts.receives, .receives = counts.sends});
  }
  for (const auto index : shared) {
    if (adder_of(index) != own) {
      gradient_of(index) = receive_gradient(index, adder_of(index));
    }
    // In place, as autograd does, so that views of the gradient follow.
    if (const auto& total = earlier[index]; total.defined()) {
      gradient_of(index) = gradient_of(index).defined() ? total.add_(gradient_of(index)) : total;
    }
  }
  mailbox_.flush();
}

at::Tensor Holdings::gather(const std::string& name) {
  const at::NoGradGuard no_grad;
  const auto entry = std::ranges::find(entries_, name, &Entry::name);
  TESSERA_CHECK(entry != entries_.end(), "Pipeline: the model has no tensor \"{}\".", name);
  const auto& meshes = mailbox_.meshes();
  const size_t writer = std::ranges::find_if(meshes,
                                             [](const DeviceMesh& mesh) {
                                               return grid_of(mesh).coordinates_of(0).has_value();
                                             }) -
                        meshes.begin();
  const size_t holder = entry->holders.contains(writer) ? writer : *entry->holders.begin();
  const int64_t label = label_of(entry - entries_.begin());
  if (mailbox_.own() == holder) {
    mailbox_.send(writer, label, {Parcel{entry->tensor}});
    mailbox_.exchange(writer, {.sends = 1});
    mailbox_.flush();
  }
  at::Tensor whole;
  if (mailbox_.own() == writer) {
    mailbox_.exchange(holder, {.receives = 1});
    whole = full_tensor(mailbox_.receive(holder, label)[0].tensor);
  }
  if (mailbox_.mesh().world().rank() != 0) {
    return {};
  }
  // `whole` may be this mesh's plain buffer itself, so return a copy.
  return is_distributed_tensor(entry->tensor) ? whole : whole.clone();
}

}  // namespace tessera::detail
