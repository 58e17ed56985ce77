#include <sstream>

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/dispatch/shapes_only.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {
namespace {

/// Ops on smaller tensors really run, so that counts and indices are right.
constexpr int64_t kSmallestSkipped = 1 << 14;

/// The results of each call that has been seen, with meta tensors for their tensors.
thread_local std::unordered_map<std::string, Stack> known_results;

void move_operands(Stack& stack, at::Device device) {
  transform_operands(stack, [&](size_t, const at::Tensor& tensor) {
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
  });
}

std::string call_text(const OpEntry& entry, const Stack& stack) {
  std::ostringstream text;
  text << entry.name;
  for (const auto& value : stack) {
    for (const auto& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (!item.isTensor()) {
        text << item << ',';
      } else if (const auto& tensor = item.toTensor(); tensor.defined()) {
        text << tensor.scalar_type() << tensor.sizes() << tensor.strides();
      }
    }
    text << ';';
  }
  return text.str();
}

/// Uninitialised results for the ops that have no meta kernel, and would take too much time or
/// memory to run even once. Nothing for other ops.
std::optional<Tensors> costly_results(const OpEntry& entry, const OpCall& call) {
  const auto like = [&](const char* name) { return at::empty_like(call.tensor(name)); };
  if (entry.name == "_scaled_dot_product_flash_attention_for_cpu") {
    const auto query = like("query");
    return {
        {query, query.new_empty(query.sizes().slice(0, 3), at::toOpMathType(query.scalar_type()))}};
  }
  if (entry.name == "_scaled_dot_product_flash_attention_for_cpu_backward") {
    return {{like("query"), like("key"), like("value")}};
  }
  if (entry.name == "embedding_dense_backward") {
    const auto rows = call.tensor("grad_output");
    return {{rows.new_empty({call["num_weights"].toInt(), rows.size(-1)})}};
  }
  if (entry.name == "index_select" && call.tensor().dim() > 0) {
    auto sizes = call.tensor().sizes().vec();
    sizes[call.dim(call.tensor().dim())] = call.tensor("index").numel();
    return {{call.tensor().new_empty(sizes)}};
  }
  return std::nullopt;
}

Stack find_results(const OpEntry& entry, c10::DispatchKeySet keys, Stack arguments) {
  Stack on_meta = arguments;
  move_operands(on_meta, at::kMeta);
  BoundCall call(entry.op, on_meta);
  if (const auto results = costly_results(entry, call)) {
    call.finish(*results);
    return on_meta;
  }
  if (entry.op.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    try {
      entry.op.callBoxed(&on_meta);
      return on_meta;
    } catch (const c10::NotImplementedError&) {  // NOLINT(bugprone-empty-catch): so run it once
    }
  }
  entry.op.redispatchBoxed(keys, &arguments);
  move_operands(arguments, at::kMeta);
  return arguments;
}

/// Leaves the written arguments as the results, resizing those that are to receive one.
void skip_writes(const OpEntry& entry, c10::DispatchKeySet keys, Stack& stack) {
  const auto& schema = entry.op.schema();
  Stack written;
  bool needs_sizes = false;
  for (size_t index = 0; index < stack.size(); ++index) {
    const auto& argument = schema.arguments()[index];
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      written.push_back(stack[index]);
      needs_sizes |=
          argument.is_out() && stack[index].isTensor() && stack[index].toTensor().numel() == 0;
    }
  }
  written.erase(written.begin(), written.end() - std::ssize(schema.returns()));
  const auto results = needs_sizes ? find_results(entry, keys, stack) : Stack();
  for (size_t index = 0; index < results.size(); ++index) {
    written[index].toTensor().resize_(results[index].toTensor().sizes());
  }
  stack = std::move(written);
}

}  // namespace

ShapesOnly::ShapesOnly() : scope_(skips_values, true), intercept_(kDispatchKey) {
  install();
  known_results.clear();
}

void run_on_shapes(const OpEntry& entry, c10::DispatchKeySet keys, Stack& stack) {
  bool is_large = false;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    is_large |= tensor.is_cpu() && tensor.numel() >= kSmallestSkipped;
  });
  const auto& schema = entry.op.schema();
  const bool touches_values = is_large && !entry.is_view && !entry.op.hasTag(at::Tag::inplace_view);
  const bool only_writes =
      schema.is_mutable() && std::ranges::all_of(schema.returns(), &c10::Argument::alias_info);
  if (touches_values && only_writes) {
    skip_writes(entry, keys, stack);
  } else if (touches_values && !schema.is_mutable() &&
             entry.op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    const auto text = call_text(entry, stack);
    if (!known_results.contains(text)) {
      known_results.emplace(text, find_results(entry, keys, stack));
    }
    stack = known_results.at(text);
    move_operands(stack, at::kCPU);
  } else {
    // The ops that a composite calls come here in their turn.
    entry.op.redispatchBoxed(keys, &stack);
  }
}

}  // namespace tessera::detail
