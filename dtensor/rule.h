#pragma once

#include <functional>
#include <memory>

#include <tessera/dtensor/placement.h>
#include <tessera/dtensor/rules/op_call.h>

namespace tessera {

namespace detail {
struct RuleData;
}

/// How an op may run on shards. A rule is data, and knows no mesh.
///
/// The op may run with any labelled dim sharded. A result without that label is then Partial.
/// Methods name arguments as the op's schema does, several of them separated by spaces.
class Rule {
 public:
  /// Names a dim of an operand or result, as in an einsum. Dims with one label are sharded alike.
  struct Label {
    /// The default is no label: the op needs the dim whole.
    int id = -1;
    /// How many consecutive indices of this dim belong to one index of the label.
    int64_t scale = 1;
  };
  /// For the leading dims of a tensor. Any further dims have no label.
  using Labels = std::vector<Label>;

  /// Reduces a Partial tensor.
  using Reduce = at::Tensor (*)(const at::Tensor&);
  /// Computes an op from other ops. Returns its results, or none if `call.run()` has left them in
  /// the call already.
  using Composite = std::function<Tensors(OpCall& call, Reduce reduced)>;
  using Kernel = std::function<void(OpCall& call)>;

  /// A pattern for each tensor argument and each result, as in "mk,kn->mn". A letter is a label,
  /// and "_" a dim that must be whole. A leading "*" stands for any dims before the rest, which
  /// broadcast against the other "*". With no equation nothing is labelled.
  explicit Rule(std::string_view equation = {});
  /// Every argument and result is "*".
  static Rule elementwise();
  /// The op is computed from other ops on the distributed tensors.
  static Rule composed(Composite composite);

  /// Label an argument, or add the next result, where an equation cannot.
  Rule& input(std::string_view names, const Labels& labels);

  Rule& output(Labels labels);

  /// How the parts of a Partial result combine. The default is their sum.
  Rule& reduces(ReduceOp op);
  /// The op is linear in these arguments together, so Partial sums pass through them.
  Rule& linear_in(std::string_view names);
  Rule& linear_in_each();
  /// The op only moves elements, so any Partial passes through.
  Rule& copies();
  /// The argument is added after the sum over a label, as a bias is.
  Rule& adds(std::string_view name);
  /// Result number `output` lacks `label` but does not depend on it, so it stays replicated, and
  /// not Partial, when that label is sharded.
  Rule& independent(size_t output, char label);
  /// The op reads only the shape and dtype of these arguments.
  Rule& shape_only(std::string_view names);
  /// The op writes to these arguments, though its schema does not say so.
  Rule& mutates(std::string_view names);
  /// The op's kernel cannot take an empty shard, so a rank that has one runs it on zeros instead.
  Rule& needs_elements();
  /// Results are laid out in memory as the operands are, where other ops' are contiguous.
  Rule& keeps_memory_order();
  /// The argument gives the sizes of the first result, so each rank passes those of its shard.
  Rule& sized_by(std::string_view name, std::vector<int64_t> sizes);
  /// Runs on the shards in place of the op. It ends with `call.run()` or `call.finish(results)`.
  Rule& locally(Kernel kernel);

 private:
  friend struct detail::RuleData;

  /// Shared between copies until one of them changes.
  std::shared_ptr<detail::RuleData> data_;
};

/// Makes the rule for one call. Its answer is cached, so it may depend on shapes, dtypes,
/// devices, numbers, strings and lists of those, but never on the values of tensors or on objects.
using RuleFunction = std::function<Rule(const OpCall& call)>;

}  // namespace tessera
