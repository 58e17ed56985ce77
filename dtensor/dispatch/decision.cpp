#include <ATen/ATen.h>
#include <torch/csrc/autograd/graph_task.h>

#include <tessera/dtensor/dispatch/decision.h>
#include <tessera/dtensor/dispatch/local_kernels.h>
#include <tessera/dtensor/dispatch/strides.h>
#include <tessera/dtensor/rules/solver.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/comm/claims.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/narrow_sums.h>

namespace tessera::detail {
namespace {

using Mode = Decision::Mode;

class Decider {
 public:
  Decider(const OpEntry& entry, Stack& stack) : entry_(entry), stack_(stack) {
    for_each_placed_operand(stack, [&](const at::Tensor& tensor, size_t argument, int64_t) {
      const auto* alias = entry.op.schema().arguments()[argument].alias_info();
      operands_.push_back({tensor, state_of(tensor), alias != nullptr && alias->isWrite()});
      if (operands_.back().state != nullptr) {
        refuse_other_stage(*operands_.back().state);
      }
    });
    decision_ = std::make_shared<Decision>(common_mesh());
    decision_->inputs.resize(operands_.size());
  }

  std::shared_ptr<Decision> run() {
    for (const auto& operand : operands_) {
      const auto& layout = decision_->layouts.emplace_back(
          operand.state != nullptr ? operand.state->spec->layout
                                   : replicated_layout(decision_->mesh, operand.tensor.sizes()));
      is_weight_.push_back(operand.marks().is_weight);
      decision_->writes_weight |= operand.is_written && operand.marks().is_weight;
      decision_->inputs[is_weight_.size() - 1].is_read = !operand.is_written;
      decision_->mixes_weight_and_plain |= operand.state == nullptr && !layout.sizes.empty();
    }
    decision_->mixes_weight_and_plain &=
        std::ranges::count(is_weight_, true) > 0 && !entry_.op.schema().is_mutable();
    decision_->compares_ranks = compares_ranks(grid_of(decision_->mesh));
    if (!decide_grid_change() && !decide_storage_gather()) {
      decide_op();
    }
    return decision_;
  }

 private:
  struct Argument {
    at::Tensor tensor;
    TensorState* state;
    bool is_written;

    Marks marks() const { return state != nullptr ? state->spec->marks : Marks{}; }
  };

  /// The mesh on which the op runs: that of the written operand, or else of the first one that is
  /// not replicated, widened to the other operands' axes.
  DeviceMesh common_mesh() const {
    const auto& leader = *std::ranges::max_element(operands_, {}, [](const Argument& operand) {
      const bool is_distributed = operand.state != nullptr;
      return std::tuple(is_distributed, operand.is_written,
                        is_distributed && !operand.state->spec->layout.is_replicated());
    });
    DeviceMesh mesh = leader.state->spec->mesh;
    grid_of(mesh).coordinates();
    for (const auto& operand : operands_) {
      if (operand.state != nullptr && operand.state->spec->grid().id == grid_of(mesh).id) {
        const AxisMask own = mask_of(operand.state->spec->mesh);
        const AxisMask both = own | mask_of(mesh);
        if (both != mask_of(mesh)) {
          mesh = both == own ? operand.state->spec->mesh : submesh(mesh, both);
        }
      }
    }
    return mesh;
  }

  bool decide_grid_change() {
    const auto& grid = grid_of(decision_->mesh);
    for (size_t index = 0; index < operands_.size(); ++index) {
      const auto* state = operands_[index].state;
      if (state == nullptr || state->spec->grid().id == grid.id) {
        continue;
      }
      TESSERA_CHECK(
          std::ranges::is_permutation(grid.ranks, state->spec->grid().ranks) &&
              !operands_[index].is_written,
          "{}: operands lie on {} and on {}. Move one with redistribute(mesh, placements).",
          entry_.name, decision_->mesh.to_string(), state->spec->mesh.to_string());
      decision_->mode = Mode::ChangeGrid;
      decision_->inputs[index].replacement =
          make_spec(decision_->mesh, replicated_layout(decision_->mesh, state->spec->layout.sizes));
      if (!state->spec->layout.is_replicated()) {
        decision_->unplanned = fmt::format("to move {} to another mesh", state->spec->to_string());
      }
    }
    return decision_->mode == Mode::ChangeGrid;
  }

  /// Storage-only sharding stays if every operand has it, as in an optimizer's arithmetic, or if
  /// the written operand does. Any other op is a use of the tensor, and all-gathers it first.
  bool decide_storage_gather() {
    AxisMask kept = ~AxisMask{0};
    AxisMask written = 0;
    AxisMask any = 0;
    for (const auto& operand : operands_) {
      const AxisMask storage = operand.marks().storage;
      kept &= operand.tensor.dim() > 0 ? storage : ~AxisMask{0};
      written |= operand.is_written ? storage : 0;
      any |= storage;
    }
    for (size_t index = 0; index < operands_.size(); ++index) {
      if ((operands_[index].marks().storage & ~(kept | written)) != 0) {
        decision_->mode = Mode::GatherStorage;
        decision_->inputs[index].replacement = operands_[index].state->spec;
      }
    }
    const bool stays_on_host = !BoundCall(entry_.op, stack_).has("device") &&
                               std::ranges::any_of(operands_, [](const Argument& operand) {
                                 return operand.marks().is_offloaded;
                               });
    decision_->marks = {any & kept, operands_.size() == 1 && is_weight_[0], stays_on_host};
    return decision_->mode == Mode::GatherStorage;
  }

  void decide_op() {
    // A view runs on a meta tensor first, which checks its arguments against the global shape.
    const Tensors views = entry_.is_view ? run_on_meta(entry_.op, stack_) : Tensors{};
    BoundCall call(entry_.op, stack_, decision_->layouts);
    // Half-precision sums are not widened to fp32 under autocast, with a weight, or in backward: a
    // program that shards a weight or a batch expects its collectives in the dtype that it chose.
    call.sums_in_own_dtype = narrow_sum_dtype != at::kFloat ||
                             std::ranges::count(is_weight_, true) > 0 ||
                             torch::autograd::get_current_graph_task_id() != -1;
    decision_->is_fallback = !entry_.rule;
    const auto rule = entry_.rule ? entry_.rule(call) : Rule().mutates("running_mean running_var");
    const Signature signature(RuleData::of(rule), call);
    if (signature.composite) {
      decision_->mode = Mode::Composite;
      decision_->composite = signature.composite;
      decision_->order = memory_order(entry_.op, signature, call);
      return;
    }
    auto solution = solve(signature, decision_->layouts, is_weight_);
    if (entry_.is_view && decide_base_copy(views, solution)) {
      return;
    }
    decide_inputs(signature, solution);
    for (auto& axes : solution.outputs) {
      decision_->outputs.push_back({std::move(axes)});
    }
    decision_->layouts = std::move(solution.inputs);
    decide_local_call(signature);
    if (entry_.is_view) {
      decide_views(views);
    } else {
      decision_->order = memory_order(entry_.op, signature, call);
    }
    // cuDNN's attention takes its sums back as it gave them, so another order would cost two
    // copies.
    if (const auto& results = entry_.op.schema().returns();
        decision_->outputs.size() > 1 && results.size() > 1) {
      decision_->outputs[1].is_row_major = results[1].name() == "logsumexp";
    }
  }

  bool decide_base_copy(const Tensors& views, Solution& solution) {
    const auto& layout = decision_->layouts[0];
    if (!views.empty() && views[0].dim() == 0 && !solution.outputs.empty() &&
        !std::ranges::all_of(solution.outputs[0], &AxisState::is_replicated)) {
      solution.inputs[0] = replicated_layout(decision_->mesh, layout.sizes);
    }
    if (solution.inputs[0] == layout) {
      return false;
    }
    decision_->mode = Mode::CopyBase;
    // The copy keeps the strides, gaps included, since they decide whether `reshape` aliases.
    decision_->inputs[0].replacement = make_spec(
        decision_->mesh, solution.inputs[0], decision_->marks, operands_[0].tensor.strides().vec());
    note_move(layout, solution.inputs[0]);
    return true;
  }

  void note_move(const Layout& from, const Layout& to) {
    const auto& grid = grid_of(decision_->mesh);
    decision_->unplanned +=
        fmt::format("{} {} to {}", decision_->unplanned.empty() ? "to move" : ", and",
                    describe(from, grid), describe(to, grid));
  }

  /// Whether `beta` is 0, so that the addend of `addmm` or a similar op may be uninitialised.
  bool ignores_addend() const {
    const BoundCall call(entry_.op, stack_);
    return call.has("beta") && call["beta"].toScalar().equal(0);
  }

  void decide_inputs(const Signature& signature, const Solution& solution) {
    for (size_t index = 0; index < operands_.size(); ++index) {
      const auto& from = decision_->layouts[index];
      const auto& to = solution.inputs[index];
      auto& input = decision_->inputs[index];
      input.is_mutated = signature.inputs[index].is_mutated;
      input.is_read = input.is_read && !signature.inputs[index].is_shape_only &&
                      !(signature.inputs[index].is_addend && ignores_addend());
      if (from == to) {
        continue;
      }
      if (signature.inputs[index].is_shape_only) {
        input.stand_in = sizes_of(to.region(grid_of(decision_->mesh).coordinates()));
        continue;
      }
      input.move = find_move(decision_->mesh, from, to);
      input.move_back = input.is_mutated ? find_move(decision_->mesh, to, from) : nullptr;
      if (input.move->communicates() || (input.move_back && input.move_back->communicates())) {
        note_move(from, to);
      }
    }
  }

  void decide_local_call(const Signature& signature) {
    const auto& coordinates = grid_of(decision_->mesh).coordinates();
    decision_->kernel = signature.kernel;
    const BoundCall call(entry_.op, stack_);
    decision_->local_kernel = choose_local_kernel(entry_, call);
    decision_->uses_generator = entry_.op.hasTag(at::Tag::nondeterministic_seeded) &&
                                (!call.has("dropout_p") || call["dropout_p"].toDouble() > 0);
    decision_->reduction = signature.reduction;

    if (signature.kernel || signature.needs_elements || !signature.size_argument.empty()) {
      for (const auto& layout : decision_->layouts) {
        decision_->regions.push_back(layout.region(coordinates));
      }
    }
    if (signature.needs_elements) {
      decide_stand_ins(signature);
    }
    if (!signature.size_argument.empty()) {
      decision_->regions.push_back(
          Layout{signature.sizes, decision_->outputs[0].axes}.region(coordinates));
      decision_->local_sizes.emplace(&call[signature.size_argument] - stack_.data(),
                                     sizes_of(decision_->regions.back()));
    }
  }

  /// Where this rank holds no index of a label, the op runs on one index of zeros. That gives the
  /// results' other sizes and dtypes, and any error about the arguments, as on the other ranks.
  void decide_stand_ins(const Signature& signature) {
    std::vector<int> empty_labels;
    for (size_t index = 0; index < operands_.size(); ++index) {
      auto sizes = sizes_of(decision_->regions[index]);
      for (size_t dim = 0; dim < sizes.size(); ++dim) {
        if (sizes[dim] == 0 && decision_->layouts[index].sizes[dim] > 0) {
          const Label label = signature.inputs[index].labels[dim];
          empty_labels.push_back(label.id);
          sizes[dim] = label.scale;
          decision_->inputs[index].stand_in = sizes;
        }
      }
    }
    for (size_t index = 0; index < signature.outputs.size(); ++index) {
      const auto& labels = signature.outputs[index].labels;
      for (const int id : empty_labels) {
        if (const auto found = std::ranges::find(labels, id, &Label::id); found != labels.end()) {
          decision_->outputs[index].emptied.push_back(found - labels.begin());
        } else {
          decision_->outputs[index].is_identity = signature.reduction != ReduceOp::Sum;
        }
      }
    }
  }

  void decide_views(const Tensors& views) {
    decision_->mode = Mode::View;
    decision_->outputs.resize(views.size(), {AxisStates(grid_of(decision_->mesh).ndim())});
    for (size_t index = 0; index < views.size(); ++index) {
      auto& output = decision_->outputs[index];
      output.spec = make_spec(decision_->mesh, {views[index].sizes().vec(), output.axes},
                              decision_->marks, views[index].strides().vec());
    }
  }

  const OpEntry& entry_;
  Stack& stack_;
  c10::SmallVector<Argument, 4> operands_;
  std::vector<bool> is_weight_;
  std::shared_ptr<Decision> decision_;
};

}  // namespace

std::shared_ptr<Decision> decide(const OpEntry& entry, Stack& stack) {
  return Decider(entry, stack).run();
}

}  // namespace tessera::detail
