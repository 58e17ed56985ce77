#include <atomic>

#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/registry.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/rules/signature.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/text.h>

namespace tessera {
namespace detail {
namespace {

bool returns_view(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !schema.is_mutable()) || schema.name() == "aten::_unsafe_view" ||
         schema.name().starts_with("aten::unsafe_split");
}

}  // namespace

OpEntry make_entry(const c10::OperatorHandle& op) {
  static std::atomic<uint64_t> entries = 0;
  const auto& schema = op.schema();
  OpEntry entry{.op = op, .name = c10::toString(op.operator_name()), .id = mix(0, ++entries)};
  entry.is_view = returns_view(schema);
  entry.reads_numbers = !op.hasTag(at::Tag::pointwise);
  if (entry.name.starts_with("aten::")) {
    entry.name.erase(0, std::strlen("aten::"));
    const auto* rule = RuleTable::builtin().find(base_name(schema.name()));
    const auto takes_tensor = [](const c10::Argument& argument) {
      return !argument.is_out() && argument.type()->str().starts_with("Tensor");
    };
    if (rule != nullptr && std::ranges::any_of(schema.arguments(), takes_tensor)) {
      entry.rule = *rule;
    }
    if (choose_special_handler(entry) || choose_variant_handler(entry)) {
      return entry;
    }
  }
  entry.handler = run_by_rule;
  return entry;
}

}  // namespace detail

void register_rule(std::string_view op, const Rule& rule) {
  register_rule(op, [rule](const OpCall&) { return rule; });
}

void register_rule(std::string_view op, RuleFunction rule) {
  auto& entry = detail::installed_entry(detail::find_op(op));
  entry.rule = [rule = std::move(rule)](const OpCall& call) {
    auto made = rule(call);
    detail::Signature::check_names(detail::RuleData::of(made), call.schema());
    return made;
  };
  entry.handler = detail::run_by_rule;
  entry.reads_numbers = true;
  entry.id = detail::mix(entry.id, 1);
}

c10::OperatorHandle detail::find_op(std::string_view name) {
  const auto parts = split(name, '.');
  const auto op =
      c10::Dispatcher::singleton().findSchema({parts[0], parts.size() > 1 ? parts[1] : ""});
  if (!op) {
    fail("there is no op \"{}\". Name one as \"library::op\" or \"library::op.overload\".", name);
  }
  return *op;
}

std::vector<std::string> ops_with_rules() {
  std::vector<std::string> names;
  for (const auto* entry : detail::installed_entries()) {
    if (entry->rule) {
      names.push_back(c10::toString(entry->op.operator_name()));
    }
  }
  return names;
}

}  // namespace tessera
