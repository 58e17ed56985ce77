#include <set>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <tessera/dtensor/dispatch/op_observer.h>
#include <tessera/dtensor/dispatch/shapes_only.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/extension.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/infer/trace.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/generators.h>
#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {
namespace {

bool reads_only_shapes(const std::string& name) {
  return name.ends_with("_like") || name.starts_with("new_");
}

/// The use that `op` makes of a parameter, without the parameter's own dims.
std::optional<WeightUse> find_use(const ModuleTrace& trace, TracedOp& op) {
  const auto is_weight = [&](ValueId value) {
    const auto& source = trace.values[value].source;
    return source && trace.is_parameter(*source) && trace.values[value].sizes.size() >= 2;
  };
  const bool adds = op.name == "addmm" || op.name == "baddbmm";
  if (op.operands.size() < (adds ? 3 : 2) || op.results.empty()) {
    return std::nullopt;
  }
  const ValueId first = op.operands[adds ? 1 : 0];
  const ValueId second = op.operands[adds ? 2 : 1];
  if (is_weight(first) == is_weight(second)) {
    return std::nullopt;
  }
  const int64_t last = std::ssize(trace.values[op.results[0]].sizes) - 1;
  if (adds || op.name == "mm" || op.name == "bmm") {
    return is_weight(second) ? WeightUse{0, second, first, last - 1, last, last}
                             : WeightUse{0, first, second, last, last - 1, last - 1};
  }
  const BoundCall call(op.entry->op, op.arguments);
  if (op.name == "convolution" && is_weight(second) && call["groups"].toInt() == 1) {
    return WeightUse{0, second, first, call.flag("transposed") ? 0 : 1, 1, 1};
  }
  if ((op.name == "embedding" || op.name.starts_with("_embedding_bag")) && is_weight(first)) {
    return WeightUse{.weight = first, .input = second, .result_dim = last, .is_lookup = true};
  }
  return std::nullopt;
}

std::optional<WeightUse> describe_use(const ModuleTrace& trace, TracedOp& op) {
  auto use = find_use(trace, op);
  if (!use) {
    return use;
  }
  const auto& weight = trace.values[use->weight];
  // The two dims that take part are the first of a convolution's weight, and the last of others.
  const int64_t first = op.name == "convolution" ? 0 : std::ssize(weight.sizes) - 2;
  const auto row = trace.source_dim(use->weight, use->weight_dim);
  const auto column = trace.source_dim(use->weight, use->weight_dim == first ? first + 1 : first);
  if (!row || !column) {
    return std::nullopt;
  }
  use->parameter = weight.source.value();
  use->row_dim = *row;
  use->column_dim = *column;
  return use;
}

class Tracer {
 public:
  explicit Tracer(const torch::nn::Module& root) {
    for (const auto& [name, tensor] : distinct_parameters(root)) {
      const auto* state = state_of(tensor);
      TESSERA_CHECK(state == nullptr || !state->parameter,
                    "infer_plan: {} has been placed already. Infer a plan before any "
                    "parallelize_module, fully_shard or replicate.",
                    name);
      add_state(tensor, /*is_parameter=*/true);
    }
    trace.parameters = trace.state.size();
    for (const auto& buffer : root.buffers()) {
      if (buffer.defined()) {
        add_state(buffer, /*is_parameter=*/false);
      }
    }
  }

  void run_op(const OpEntry& entry, Stack& stack) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    TracedOp op{&entry, base_name(entry.op.schema().name()), stack};
    transform_operands(op.arguments, [&](size_t /*index*/, const at::Tensor& tensor) {
      op.operands.push_back(value_of(tensor));
      trace.values[op.operands.back()].is_blank |= blank_memory_.contains(memory_of(tensor));
      return tensor.layout() != at::kStrided || tensor.is_nested()
                 ? tensor
                 : at::empty_strided(tensor.sizes(), tensor.strides(),
                                     tensor.options().device(at::kMeta));
    });
    const bool is_blank = !reads_only_shapes(op.name) && has_operand(op, &TracedValue::is_blank);
    use_stand_ins(op, is_blank, stack);
    // What comes from no weight is really computed, since the module may keep it, as with a mask.
    const ScopedValue skips(skips_values, is_blank);
    const c10::impl::ExcludeDispatchKeyGuard plain(is_blank ? c10::DispatchKeySet()
                                                            : c10::DispatchKeySet(kDispatchKey));
    entry.op.callBoxed(&stack);
    record(std::move(op), is_blank, stack);
  }

  Tensors run_call(const torch::nn::Module& module, const Tensors& inputs,
                   const std::function<Tensors()>& run) {
    const auto first_of = [&](const Tensors& tensors) {
      return !tensors.empty() && tensors[0].defined() ? std::optional(value_of(tensors[0]))
                                                      : std::nullopt;
    };
    const size_t index = trace.calls.size();
    trace.calls.push_back({&module, trace.ops.size(), 0, first_of(inputs)});
    auto outputs = run();
    trace.calls[index].end = trace.ops.size();
    trace.calls[index].output = first_of(outputs);
    return outputs;
  }

  /// The module may have kept a tensor that has no values. It does no harm if the next call
  /// replaces it, so only a use of it is an error.
  void forbid_blank_tensors() {
    std::set<const void*> real;
    for (const auto& tensor : trace.state) {
      real.insert(memory_of(tensor));
    }
    for (const auto& [window, known] : known_) {
      const auto storage = known.storage.lock();
      if (storage && trace.values[known.value].is_blank && !real.contains(storage.get())) {
        storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
            "this tensor has no values: it was computed from a weight during infer_plan's dry run, "
            "and the module has kept it. Infer the plan on one copy of the module and apply it to "
            "another, or reset what the module has kept.");
      }
    }
  }

  ModuleTrace trace;

 private:
  /// Autograd may hand on a shallow copy of a result, so a tensor is known by the memory it views.
  using Window = std::tuple<const void*, int64_t, Sizes, Sizes, at::ScalarType>;
  struct Known {
    ValueId value;
    /// Keeps a later storage from getting the same address.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  };

  static const void* memory_of(const at::Tensor& tensor) {
    return tensor.has_storage() && !tensor.is_nested() ? tensor.storage().unsafeGetStorageImpl()
                                                       : nullptr;
  }

  static std::optional<Window> window_of(const at::Tensor& tensor) {
    if (memory_of(tensor) == nullptr) {
      return std::nullopt;
    }
    return Window{memory_of(tensor), tensor.storage_offset(), tensor.sizes().vec(),
                  tensor.strides().vec(), tensor.scalar_type()};
  }

  ValueId add_value(const at::Tensor& tensor) {
    const ValueId id = trace.values.size();
    auto& value = trace.values.emplace_back();
    value.element_size = tensor.element_size();
    if (const auto window = window_of(tensor)) {
      value.sizes = tensor.sizes().vec();
      value.strides = tensor.strides().vec();
      known_.insert_or_assign(*window, Known{id, tensor.storage().getWeakStorageImpl()});
    }
    return id;
  }

  ValueId value_of(const at::Tensor& tensor) {
    const auto window = window_of(tensor);
    const auto found = window ? known_.find(*window) : known_.end();
    return found != known_.end() ? found->second.value : add_value(tensor);
  }

  void add_state(const at::Tensor& tensor, bool is_parameter) {
    const ValueId id = add_value(tensor);
    trace.state.push_back(tensor);
    trace.values[id].source = id;
    trace.values[id].is_blank = trace.values[id].has_gradient = is_parameter;
  }

  bool has_operand(const TracedOp& op, bool TracedValue::* property) const {
    return std::ranges::any_of(op.operands, [&](ValueId id) { return trace.values[id].*property; });
  }

  /// Zeros stand in for a parameter, and a copy for a buffer.
  at::Tensor make_stand_in(const at::Tensor& tensor, ValueId id) const {
    if (trace.is_parameter(id)) {
      return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
    }
    const ScopedValue computes(skips_values, false);
    const c10::impl::ExcludeDispatchKeyGuard plain(kDispatchKey);
    auto* state = state_of(tensor);
    if (state == nullptr) {
      return tensor.clone();
    }
    return state->spec->layout.is_replicated() && !state->initializer
               ? state->local.clone()
               : at::zeros(tensor.sizes(), tensor.options());
  }

  void use_stand_ins(const TracedOp& op, bool is_blank, Stack& stack) {
    bool is_on_host = is_blank;
    transform_operands(stack, [&](size_t index, const at::Tensor& tensor) {
      const ValueId id = op.operands[index];
      is_on_host |= tensor.is_cpu() && tensor.dim() > 0;
      if (id >= trace.state.size() && state_of(tensor) == nullptr) {
        return tensor;
      }
      auto& stand_in = stand_ins_[id];
      return stand_in.defined() ? stand_in : stand_in = make_stand_in(tensor, id);
    });
    if (!is_on_host) {
      return;
    }
    // Only the CPU has memory that costs nothing, so a model on a GPU is traced there too.
    const ScopedValue computes(skips_values, false);
    const c10::impl::ExcludeDispatchKeyGuard plain(kDispatchKey);
    transform_operands(stack, [](size_t /*index*/, const at::Tensor& tensor) {
      return tensor.is_cpu() ? tensor : tensor.cpu();
    });
    for (auto& argument : stack) {
      if (is_blank && argument.isDevice()) {
        argument = c10::Device(at::kCPU);
      }
    }
  }

  void record(TracedOp op, bool is_blank, const Stack& results) {
    const OpId id = trace.ops.size();
    const bool reads = !reads_only_shapes(op.name);
    const bool has_gradient = reads && has_operand(op, &TracedValue::has_gradient);
    const bool keeps_source = op.entry->is_view || op.name == "_to_copy";
    const auto source = keeps_source && op.operands.size() == 1
                            ? trace.values[op.operands[0]].source
                            : std::nullopt;
    for (const ValueId operand : op.operands) {
      auto& readers = trace.values[operand].readers;
      if (reads && (readers.empty() || readers.back() != id)) {
        readers.push_back(id);
      }
    }
    for_each_operand(results, [&](const at::Tensor& tensor) {
      auto& value = trace.values[op.results.emplace_back(add_value(tensor))];
      value.producer = id;
      value.source = source;
      value.is_blank = is_blank;
      if (is_blank && memory_of(tensor) != nullptr && op.entry->op.schema().is_mutable()) {
        blank_memory_.insert(memory_of(tensor));
      }
      value.has_gradient = has_gradient && (tensor.is_floating_point() || tensor.is_complex());
    });
    op.use = describe_use(trace, op);
    trace.ops.push_back(std::move(op));
  }

  std::map<Window, Known> known_;
  /// Storages to which something blank has been written, so that all their views are blank.
  std::set<const void*> blank_memory_;
  std::map<ValueId, at::Tensor> stand_ins_;
};

}  // namespace

std::optional<int64_t> ModuleTrace::source_dim(ValueId value, int64_t dim) const {
  const auto& own = values[value];
  const auto& source = values[own.source.value()];
  for (int64_t other = 0; other < std::ssize(source.sizes); ++other) {
    // The stride of a dim of size 1 means nothing.
    const bool is_single = own.sizes[dim] == 1;
    if (is_single == (source.sizes[other] == 1) &&
        (is_single || own.strides[dim] == source.strides[other])) {
      return other;
    }
  }
  return std::nullopt;
}

ValueId ModuleTrace::before_views(ValueId value) const {
  for (auto producer = values[value].producer; producer && ops[*producer].entry->is_view;
       producer = values[value].producer) {
    value = ops[*producer].operands[0];
  }
  return value;
}

ModuleTrace trace_module(const torch::nn::Module& root, const std::function<void()>& forward) {
  const ScopedValue undisturbed(random_state(), random_state());
  const auto plain_undisturbed = GeneratorStates::keep(at::kCPU);
  const ScopedValue<const DeviceMesh*> not_deferring(deferring_mesh, nullptr);
  const at::NoGradGuard no_grad;
  const MemoryMeter meter;
  const ShapesOnly shapes_only;
  Tracer tracer(root);
  const OpObserver see_op = std::bind_front(&Tracer::run_op, &tracer);
  const CallObserver see_call = std::bind_front(&Tracer::run_call, &tracer);
  const ScopedValue<const OpObserver*> ops(op_observer, &see_op);
  const ScopedValue<const CallObserver*> calls(call_observer, &see_call);
  forward();
  // Autocast would go on handing out its casts of the stand-ins.
  at::autocast::clear_cache();
  tracer.forbid_blank_tensors();
  return std::move(tracer.trace);
}

}  // namespace tessera::detail
