#pragma once

#include <tessera/dtensor/rule.h>

namespace tessera {

/// Sets the sharding rule of one overload, named as "my_library::my_op" or "aten::add.Tensor".
/// Every rank must do so, and not while another thread runs that op.
void register_rule(std::string_view op, const Rule& rule);
void register_rule(std::string_view op, RuleFunction rule);

/// The overloads that have a rule, in order. Ops that LibTorch itself makes of others need none.
std::vector<std::string> ops_with_rules();

}  // namespace tessera
