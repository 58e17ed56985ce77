#include <tessera/plans/infer/choice.h>
#include <tessera/plans/infer/pairs.h>
#include <tessera/plans/styles/layer_form.h>

namespace tessera::detail {
namespace {

/// Weights are worth sharding if, left whole, they would add this much to a rank's weights, or if
/// they take this share of the multiplications.
constexpr double kWorthwhileGrowth = 0.01;
constexpr double kWorthwhileWork = 0.05;
/// A layer with no partner takes twice the collectives of one that has. So such layers may stay
/// whole up to the first share of the weights, and any that are under the second always do.
constexpr double kMostWhole = 0.06;
constexpr double kLeastAlone = 0.005;

class Chooser {
 public:
  Chooser(const ModuleTrace& trace, int64_t degree) : trace_(trace), degree_(degree) {
    for (ValueId id = 0; id < trace.parameters; ++id) {
      all_bytes_ += static_cast<double>(trace.values[id].bytes());
    }
    for (OpId id = 0; id < trace.ops.size(); ++id) {
      if (const auto& use = trace.ops[id].use) {
        (use->is_lookup ? lookups_ : products_).push_back(id);
      }
    }
    for (const OpId id : products_) {
      const auto& use = use_of(id);
      const auto& result = trace.values[trace.ops[id].results[0]].sizes;
      const auto& weight = trace.values[use.weight].sizes;
      const int64_t terms = trace.ops[id].name == "convolution"
                                ? product(weight) / std::max<int64_t>(result[1], 1)
                                : weight[use.weight_dim];
      const double work = static_cast<double>(product(result)) * static_cast<double>(terms);
      work_[use.parameter] += work;
      all_work_ += work;
    }
  }

  PlanChoice run(bool sequence_parallel) {
    choose_pairs();
    choose_heads();
    share_boundaries();
    choose_tables();
    choose_lone_layers();
    if (sequence_parallel) {
      shard_sequence();
    }
    return std::move(choice_);
  }

 private:
  const WeightUse& use_of(OpId id) const { return trace_.ops[id].use.value(); }

  bool is_worthwhile(const std::set<ValueId>& weights) const {
    double bytes = 0;
    double work = 0;
    for (const ValueId id : weights) {
      bytes += trace_.is_parameter(id) ? static_cast<double>(trace_.values[id].bytes()) : 0;
      work += work_.contains(id) ? work_.at(id) : 0;
    }
    return bytes * static_cast<double>(degree_ - 1) >= kWorthwhileGrowth * all_bytes_ ||
           work > kWorthwhileWork * all_work_;
  }

  void shard(ValueId id, const Shard& placement) {
    taken_.try_emplace(id, placement);
    choice_.weights.try_emplace(id, PlanChoice::Weight{placement});
  }

  /// Flows whose weights have the same shapes, as those of repeated blocks do, count together.
  void take_worthwhile(const std::vector<Flow>& flows) {
    const auto kind_of = [&](const Flow& flow) {
      std::set<Sizes> shapes;
      for (const auto& [id, placement] : flow.shardings) {
        shapes.insert(trace_.values[id].sizes);
      }
      return shapes;
    };
    std::map<std::set<Sizes>, std::set<ValueId>> kinds;
    for (const auto& flow : flows) {
      auto& weights = kinds[kind_of(flow)];
      for (const auto& [id, placement] : flow.shardings) {
        weights.insert(id);
      }
    }
    std::erase_if(kinds, [&](const auto& kind) { return !is_worthwhile(kind.second); });
    for (const auto& flow : flows) {
      if (kinds.contains(kind_of(flow))) {
        for (const auto& [id, placement] : flow.shardings) {
          shard(id, placement);
        }
      }
    }
  }

  bool has_role(OpId id, int64_t WeightUse::* dim) const {
    const auto found = taken_.find(use_of(id).parameter);
    return found != taken_.end() && found->second.dim == use_of(id).*dim;
  }

  void choose_pairs() {
    const auto pairs = find_pairs(trace_, degree_);
    take_worthwhile(pairs);
    for (const auto& pair : pairs) {
      if (pair.has_shared_operand || pair.has_broadcast) {
        sharing_.insert(pair.shardings.begin(), pair.shardings.end());
      }
    }
    std::ranges::copy_if(products_, std::back_inserter(paired_rows_),
                         [&](OpId id) { return has_role(id, &WeightUse::row_dim); });
  }

  /// A head is a column layer whose result may stay sharded to the end, as logits may.
  void choose_heads() {
    std::vector<Flow> heads;
    for (const OpId id : products_) {
      const auto& use = use_of(id);
      if (!taken_.contains(use.parameter) &&
          trace_.values[trace_.ops[id].results[0]].sizes[use.result_dim] >= degree_) {
        if (auto flow = flow_from(trace_, id, taken_);
            flow.verdict == Flow::Verdict::Flows && flow.rows.empty()) {
          heads.push_back(std::move(flow));
        }
      }
    }
    take_worthwhile(heads);
  }

  /// The layers that make keys which heads share stay whole. Their inputs' gradients are Partial,
  /// so they join the boundary of the column layers beside them.
  void share_boundaries() {
    std::set<ValueId> inputs;
    for (const OpId id : products_) {
      if (has_role(id, &WeightUse::column_dim) && sharing_.contains(use_of(id).parameter)) {
        inputs.insert(trace_.before_views(use_of(id).input));
      }
    }
    for (const OpId id : products_) {
      const auto& use = use_of(id);
      if (trace_.values[use.input].has_gradient &&
          inputs.contains(trace_.before_views(use.input))) {
        choice_.weights.try_emplace(use.parameter, PlanChoice::Weight{Replicate()});
      }
    }
  }

  /// The outermost call whose argument is all that is ever made of a lookup's result, by linear
  /// ops. A Partial sum can travel that far. Null if there is none, or if its module is called
  /// twice.
  const TracedCall* entrance_of(OpId lookup) const {
    static const std::set<std::string> kLinear{"add",   "mul",       "view",   "_unsafe_view",
                                               "clone", "unsqueeze", "expand", "_reshape_alias"};
    const auto is_same_table = [&](OpId id) {
      return use_of(id).parameter == use_of(lookup).parameter;
    };
    if (trace_.ops[lookup].name != "embedding" ||
        std::ranges::count_if(lookups_, is_same_table) > 1) {
      return nullptr;
    }
    for (ValueId id = trace_.ops[lookup].results[0];;) {
      const auto& readers = trace_.values[id].readers;
      for (const auto& call : trace_.calls) {
        if (call.input == id && trace_.values[id].sizes.size() >= 2 &&
            std::ranges::all_of(readers, [&](OpId reader) { return call.contains(reader); }) &&
            std::ranges::count(trace_.calls, call.module, &TracedCall::module) == 1) {
          return &call;
        }
      }
      if (readers.size() != 1 || !kLinear.contains(trace_.ops[readers[0]].name)) {
        return nullptr;
      }
      id = trace_.ops[readers[0]].results[0];
    }
  }

  /// Tables whose results are added up, as those of tokens and positions are, take one collective.
  void choose_tables() {
    std::map<const TracedCall*, std::vector<OpId>> by_entrance;
    std::map<Sizes, std::set<ValueId>> by_shape;
    for (const OpId id : lookups_) {
      const ValueId table = use_of(id).parameter;
      if (!choice_.weights.contains(table) || has_role(id, &WeightUse::row_dim)) {
        by_entrance[entrance_of(id)].push_back(id);
        by_shape[trace_.values[table].sizes].insert(table);
      }
    }
    const auto is_wanted = [&](OpId id) {
      const ValueId table = use_of(id).parameter;
      return taken_.contains(table) || is_worthwhile(by_shape[trace_.values[table].sizes]);
    };
    for (const auto& [call, lookups] : by_entrance) {
      const bool goes_together = call != nullptr && std::ranges::any_of(lookups, is_wanted);
      for (const OpId id : lookups) {
        if (goes_together || is_wanted(id)) {
          shard(use_of(id).parameter, Shard(use_of(id).row_dim));
        }
      }
      if (goes_together) {
        entered_[call] = lookups;
        if (lookups.size() > 1) {
          add_entrance(call, Replicate());
        }
      }
    }
  }

  void add_entrance(const TracedCall* call, const Placement& placement) {
    std::erase_if(choice_.entrances, [&](const auto& entrance) { return entrance.call == call; });
    choice_.entrances.push_back({call, placement});
    for (const OpId id : entered_.at(call)) {
      choice_.weights.at(use_of(id).parameter).summed = Partial();
    }
  }

  void choose_lone_layers() {
    double whole = 0;
    std::map<Sizes, std::map<ValueId, OpId>> by_shape;
    for (const OpId id : products_) {
      const auto& use = use_of(id);
      // One matrix of a stack, such as an expert's, says nothing of how the stack is best sharded.
      const bool is_of_stack =
          trace_.values[use.parameter].sizes.size() > trace_.values[use.weight].sizes.size();
      if (!choice_.weights.contains(use.parameter) && !is_of_stack) {
        by_shape[trace_.values[use.parameter].sizes].try_emplace(use.parameter, id);
      }
    }
    std::multimap<double, Sizes, std::greater<>> largest_first;
    for (const auto& [sizes, uses] : by_shape) {
      const auto each = static_cast<double>(trace_.values[uses.begin()->first].bytes());
      whole += largest_first.emplace(each * static_cast<double>(uses.size()), sizes)->first;
    }
    for (const auto& [bytes, sizes] : largest_first) {
      if (whole <= kMostWhole * all_bytes_ || bytes < kLeastAlone * all_bytes_) {
        break;
      }
      whole -= bytes;
      for (const auto& [parameter, id] : by_shape[sizes]) {
        shard_alone(id);
      }
    }
  }

  /// The narrower side is all-reduced, which costs twice as much as gathering the wider one.
  void shard_alone(OpId id) {
    const auto& use = use_of(id);
    const auto& sizes = trace_.values[use.parameter].sizes;
    const bool is_row = sizes[use.row_dim] >= sizes[use.column_dim];
    shard(use.parameter, Shard(is_row ? use.row_dim : use.column_dim));
    choice_.weights.at(use.parameter).is_lone_row = is_row;
    if (is_row) {
      return;
    }
    choice_.weights.at(use.parameter).sharded = Replicate();
    // A bias is sharded too if it is added before the result is gathered.
    const auto* call = layer_call(id);
    const auto bias = call != nullptr ? form_of_layer(*call->module).value().bias : at::Tensor();
    for (ValueId other = 0; other < trace_.parameters; ++other) {
      if (trace_.values[other].sizes == Sizes{sizes[use.column_dim]} &&
          (trace_.state[other].is_same(bias) ||
           std::ranges::count(trace_.ops[id].operands, other) > 0)) {
        shard(other, Shard(0));
      }
    }
  }

  /// The call of the hooked layer that makes this product. Null if there is none.
  const TracedCall* layer_call(OpId id) const {
    for (const auto& call : trace_.calls) {
      const auto form = call.contains(id) ? form_of_layer(*call.module) : std::nullopt;
      if (form && form->weight.is_same(trace_.state[use_of(id).parameter])) {
        return &call;
      }
    }
    return nullptr;
  }

  /// The sequence is the dim before the features.
  int64_t sequence_dim(ValueId id) const { return std::ssize(trace_.values[id].sizes) - 2; }

  void shard_sequence() {
    std::map<ValueId, int64_t> starts;
    std::map<ValueId, int64_t> row_dims;
    for (const OpId id : paired_rows_) {
      // Only a hooked layer shows the shape in which its result reaches the boundary.
      const auto* call = layer_call(id);
      const auto result = call != nullptr ? call->output : std::nullopt;
      if (!result || sequence_dim(*result) < 0 || trace_.ops[id].name == "convolution") {
        return;
      }
      row_dims[use_of(id).parameter] = starts[*result] = sequence_dim(*result);
    }
    std::vector<const TracedCall*> entrances;
    for (const auto& [call, lookups] : entered_) {
      const ValueId looked_up = trace_.ops[lookups[0]].results[0];
      const ValueId entering = call->input.value();
      if (lookups.size() == 1 && trace_.values[looked_up].sizes == trace_.values[entering].sizes) {
        row_dims[use_of(lookups[0]).parameter] = starts[looked_up] = sequence_dim(looked_up);
      } else {
        starts[entering] = sequence_dim(entering);
        entrances.push_back(call);
      }
    }
    const auto gathering = follow_sequence(trace_, starts, degree_);
    if (!gathering) {
      return;
    }
    choice_.shards_sequence = true;
    for (const auto& [id, dim] : row_dims) {
      choice_.weights.at(id).summed = Shard(dim);
    }
    for (const auto* call : entrances) {
      add_entrance(call, Shard(sequence_dim(call->input.value())));
    }
    for (const OpId id : *gathering) {
      choice_.weights.try_emplace(use_of(id).parameter, PlanChoice::Weight{Replicate()});
    }
  }

  const ModuleTrace& trace_;
  int64_t degree_;
  std::vector<OpId> products_;
  std::vector<OpId> lookups_;
  double all_bytes_ = 0;
  /// Multiplications, in all and by parameter.
  double all_work_ = 0;
  std::map<ValueId, double> work_;

  PlanChoice choice_;
  Shardings taken_;
  /// The weights of pairs in which an operand stays whole.
  Shardings sharing_;
  std::vector<OpId> paired_rows_;
  /// The lookups in sharded tables whose results reach each call.
  std::map<const TracedCall*, std::vector<OpId>> entered_;
};

}  // namespace

PlanChoice choose_plan(const ModuleTrace& trace, int64_t degree, bool sequence_parallel) {
  return degree > 1 ? Chooser(trace, degree).run(sequence_parallel) : PlanChoice();
}

}  // namespace tessera::detail
