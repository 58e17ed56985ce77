#include <set>

#include <tessera/models/exported/graph.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail::pt2 {
namespace {

constexpr size_t kMostSteps = 200'000;
constexpr size_t kDeepestCall = 64;
/// The most that functorch allows is 64.
constexpr int64_t kDeepestMap = 16;

/// What a `torch.no_grad` or a `torch.autocast` says of the steps inside it.
struct StepModes {
  bool is_without_gradient = false;
  std::optional<at::ScalarType> autocast;
};

class GraphReader {
 public:
  explicit GraphReader(Program& program) : program_(program) {
    for (size_t index = 0; index < program.modules.size(); ++index) {
      modules_.emplace(program.modules[index].path, index);
    }
  }

  void read_all(const Json& graph, SlotNames& names) {
    read_nodes(graph, names, {});
    TESSERA_CHECK(map_depth_ == 0, "a vmap does not end.");
    close_calls(0);
    program_.root.end = program_.steps.size();
  }

 private:
  void read_nodes(const Json& graph, SlotNames& names, const StepModes& modes) {
    for (const auto& node : list_in(graph.at("nodes"))) {
      const auto target = node.at("target").get<std::string>();
      if (target == "torch.ops.higher_order.wrap_with_set_grad_enabled") {
        auto inner = modes;
        inner.is_without_gradient = !given(node, 0).at("as_bool").get<bool>();
        read_region(node, 1, names, inner);
      } else if (target == "torch.ops.higher_order.wrap_with_autocast") {
        auto inner = modes;
        const auto& dtype = given(node, 1);
        inner.autocast = !given(node, 2).at("as_bool").get<bool>() ? at::kFloat
                         : dtype.contains("as_none") ? at::kBFloat16
                                                     : dtype_in(dtype.at("as_scalar_type"));
        read_region(node, 4, names, inner);
      } else if (!is_skipped(target)) {
        add_step(node, read_step(node, target, names), names, modes);
      }
    }
  }

  /// The check of metadata would refuse the dtypes of an Autocast, and any other device.
  static bool is_skipped(const std::string& target) {
    return target == "torch.ops.aten._assert_tensor_metadata.default" ||
           target == "torch._functorch.predispatch.lazy_load_decompositions";
  }

  static const Json& given(const Json& node, size_t index) {
    return node.at("inputs").at(index).at("arg");
  }

  /// Takes the steps of an inner graph in line. It is argument `place`, and its inputs follow it.
  void read_region(const Json& node, size_t place, SlotNames& names, const StepModes& modes) {
    const auto& graph = given(node, place).at("as_graph").at("graph");
    SlotNames inner;
    for (const auto& input : list_in(graph.at("inputs"))) {
      const auto outer = name_in(given(node, ++place));
      if (const auto name = name_in(input); name && outer) {
        inner[*name] = slot_named(names, *outer);
      }
    }
    read_nodes(graph, inner, modes);
    const auto results = result_names(node);
    for (size_t index = 0; index < results.size(); ++index) {
      if (const auto& name = results[index]) {
        names[*name] = slot_named(inner, name_in(graph.at("outputs").at(index)).value_or(""));
      }
    }
  }

  static std::vector<std::optional<std::string>> result_names(
      const Json& node, std::vector<bool>* tensors = nullptr) {
    std::vector<std::optional<std::string>> results;
    std::vector<bool> ignored;
    auto& is_tensor = tensors != nullptr ? *tensors : ignored;
    for (const auto& output : list_in(node.at("outputs"))) {
      if (const auto [kind, value] = alternative_in(output); kind == "as_tensors") {
        for (const auto& tensor : list_in(value)) {
          results.emplace_back(tensor.at("name").get<std::string>());
          is_tensor.push_back(true);
        }
      } else {
        results.push_back(name_in(output));
        is_tensor.push_back(kind == "as_tensor");
      }
    }
    return results;
  }

  Step read_step(const Json& node, const std::string& target, const SlotNames& names) const {
    Step step{.op = find_tensor_op(target)};
    try {
      if (step.op) {
        read_op_arguments(node, names, step);
        return step;
      }
      const auto add = [&](size_t index, const c10::TypePtr& type) {
        step.arguments.push_back(read_value(given(node, index), type, names, program_.slots));
      };
      if (auto function = find_number_function(target)) {
        step.kind = Step::Kind::Number;
        step.function = std::move(*function);
        for (size_t index = 0; index < step.function.arity; ++index) {
          add(index, c10::NumberType::get());
        }
        return step;
      }
      // For each part of a vmap, whether a tensor comes first, and how many arguments it has.
      static const std::map<std::string, std::tuple<Step::Kind, bool, size_t>> kMapParts{
          {"torch._functorch.predispatch._vmap_increment_nesting",
           {Step::Kind::EnterMap, false, 1}},
          {"torch._functorch.predispatch._add_batch_dim", {Step::Kind::AddMapDim, true, 3}},
          {"torch._functorch.predispatch._remove_batch_dim", {Step::Kind::RemoveMapDim, true, 4}},
          {"torch._functorch.predispatch._vmap_decrement_nesting",
           {Step::Kind::LeaveMap, false, 0}}};
      if (const auto part = kMapParts.find(target); part != kMapParts.end()) {
        const auto [kind, takes_tensor, count] = part->second;
        step.kind = kind;
        for (size_t index = 0; index < count; ++index) {
          add(index, index == 0 && takes_tensor ? c10::TypePtr(c10::TensorType::get())
                                                : c10::TypePtr(c10::IntType::get()));
        }
        return step;
      }
    } catch (const std::exception& error) {
      fail("an argument of {}: {}", target, message_of(error));
    }
    fail(
        "the op {:.200} is not supported. A model may call only ATen's ops, and no op of another "
        "library, no Python function and no control flow.",
        target);
  }

  void read_op_arguments(const Json& node, const SlotNames& names, Step& step) const {
    const auto& parameters = step.op.value().schema().arguments();
    std::map<std::string, const Json*> by_name;
    for (const auto& input : list_in(node.at("inputs"))) {
      by_name[input.at("name").get<std::string>()] = &input.at("arg");
    }
    // `reshape` stands in for `view`, and has another name for its sizes.
    if (step.op.value().schema().name() == "aten::reshape" && by_name.contains("size")) {
      by_name["shape"] = by_name.extract("size").mapped();
    }
    for (const auto& parameter : parameters) {
      if (const auto found = by_name.extract(parameter.name())) {
        step.arguments.push_back(read_argument(*found.mapped(), parameter, names, program_.slots));
      } else {
        TESSERA_CHECK(parameter.default_value(), "\"{}\" is missing.", parameter.name());
        step.arguments.push_back({.constant = parameter.default_value().value()});
      }
    }
    TESSERA_CHECK(by_name.empty(), "this LibTorch's op has no \"{:.60}\".", by_name.begin()->first);
  }

  void add_step(const Json& node, Step step, SlotNames& names, const StepModes& modes) {
    const size_t place = program_.steps.size();
    TESSERA_CHECK(place < kMostSteps, "the graph is over the limit of {} nodes.", kMostSteps);
    // No hook may see the tensors inside a vmap, so all of one counts as in the same call.
    if (map_depth_ == 0) {
      enter_calls(node);
    }
    map_depth_ += step.kind == Step::Kind::EnterMap   ? 1
                  : step.kind == Step::Kind::LeaveMap ? -1
                                                      : 0;
    const bool needs_map =
        step.kind == Step::Kind::AddMapDim || step.kind == Step::Kind::RemoveMapDim;
    TESSERA_CHECK(map_depth_ >= (needs_map ? 1 : 0) && map_depth_ <= kDeepestMap,
                  "its vmaps do not nest, or are more than {} deep.", kDeepestMap);
    bool reads_activation = false;
    for_each_slot(step.arguments, [&](Slot slot) {
      program_.slots[slot].last_read_at = place;
      reads_activation |= program_.slots[slot].is_tensor && program_.slots[slot].is_activation;
    });
    step.is_without_gradient = modes.is_without_gradient;
    // Python computes rotary angles and the like with autocast off, but an export shows that only
    // if autocast was on. So whatever comes from no weight keeps its precision.
    step.autocast = modes.autocast || reads_activation ? modes.autocast : at::kFloat;
    std::vector<bool> is_tensor;
    for (const auto& name : result_names(node, &is_tensor)) {
      const bool holds_tensor = is_tensor[step.results.size()];
      step.results.emplace_back();
      if (name) {
        step.results.back() = names[*name] = program_.slots.size();
        program_.slots.push_back({holds_tensor, reads_activation, place});
      }
    }
    program_.steps.push_back(std::move(step));
  }

  /// A node's "nn_module_stack" has "key,path,class" for each call that it is in, from the root
  /// inwards. The key tells two calls of one module apart. Nodes that only check or compute sizes
  /// have no such list, and stay in the call before them.
  void enter_calls(const Json& node) {
    const auto stack = node.at("metadata").value("nn_module_stack", "");
    size_t depth = 0;
    bool is_known = false;
    for (const auto& entry : split(stack, ';')) {
      const auto fields = split(entry, ',');
      const auto module = fields.size() == 3 ? modules_.find(fields[1]) : modules_.end();
      if (module == modules_.end()) {
        continue;
      }
      is_known = true;
      program_.modules[module->second].type = fields[2].substr(fields[2].rfind('.') + 1, 100);
      if (module->second == 0) {
        continue;
      }
      if (depth == open_.size() || open_[depth].first != entry) {
        close_calls(depth);
        TESSERA_CHECK(depth < kDeepestCall, "its modules call each other more than {} deep.",
                      kDeepestCall);
        open_.emplace_back(entry, ModuleCall{module->second, program_.steps.size()});
      }
      ++depth;
    }
    if (is_known) {
      close_calls(depth);
    }
  }

  void close_calls(size_t depth) {
    while (open_.size() > depth) {
      auto call = std::move(open_.back().second);
      open_.pop_back();
      call.end = program_.steps.size();
      if (call.end > call.begin) {
        (open_.empty() ? program_.root : open_.back().second).calls.push_back(std::move(call));
      }
    }
  }

  Program& program_;
  std::map<std::string, size_t> modules_;
  /// The calls that the next step may be in, each with its entry of the stack.
  std::vector<std::pair<std::string, ModuleCall>> open_;
  int64_t map_depth_ = 0;
};

void find_borders(const Program& program, ModuleCall& call) {
  std::set<Slot> seen;
  for (size_t place = call.begin; place < call.end; ++place) {
    for_each_slot(program.steps[place].arguments, [&](Slot slot) {
      const auto& info = program.slots[slot];
      const bool is_from_outside = !info.written_at || *info.written_at < call.begin;
      if (info.is_tensor && is_from_outside && slot >= program.tensors.size() &&
          seen.insert(slot).second) {
        call.inputs.push_back(slot);
      }
    });
  }
  std::ranges::stable_partition(call.inputs,
                                [&](Slot slot) { return program.slots[slot].is_activation; });
  for (size_t place = call.end; place-- > call.begin;) {
    for (const auto& slot : program.steps[place].results) {
      if (!slot || !program.slots[*slot].is_tensor) {
        continue;
      }
      // A style expects its layer to have a result, even if nothing reads that.
      const auto& read = program.slots[*slot].last_read_at;
      if (read ? *read >= call.end : call.outputs.empty() && call.calls.empty()) {
        call.outputs.push_back(*slot);
      }
    }
  }
  for (auto& inner : call.calls) {
    find_borders(program, inner);
  }
}

}  // namespace

void read_graph(const Json& graph, SlotNames& names, Program& program) {
  GraphReader(program).read_all(graph, names);
}

void find_lifetimes(Program& program) {
  const size_t end = program.steps.size();
  for (const auto& output : program.outputs) {
    program.slots[output.slot].last_read_at = end;
  }
  for (const auto& [target, value] : program.updates) {
    program.slots[target].last_read_at = program.slots[value].last_read_at = end;
  }
  for (Slot slot = program.tensors.size(); slot < program.slots.size(); ++slot) {
    if (const auto& info = program.slots[slot];
        info.is_tensor && info.last_read_at.value_or(end) < end) {
      program.steps[info.last_read_at.value()].last_uses.push_back(slot);
    }
  }
  for (auto& call : program.root.calls) {
    find_borders(program, call);
  }
}

}  // namespace tessera::detail::pt2
