#include <ATen/ATen.h>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

// Ops about memory and metadata, and those that return no tensor, which labels cannot describe.
namespace tessera::detail {
namespace {

/// Ops whose generic kernels only call other ops, and never touch memory.
constexpr std::string_view kDecomposed =
    "allclose dist rot90 is_same_size diag_embed alias_copy detach_copy "
    "diagonal_copy expand_copy permute_copy select_copy slice_copy split_copy "
    "split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy "
    "unsqueeze_copy view_copy _reshape_copy _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional _assert_tensor_metadata";

void decompose(const OpEntry& entry, Stack& stack) {
  using Key = c10::DispatchKey;
  entry.op.callBoxedForDispatchKey(entry.op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd)
                                       ? Key::CompositeExplicitAutograd
                                       : Key::CompositeExplicitAutogradNonFunctional,
                                   stack);
}

void item(const OpEntry& /*entry*/, Stack& stack) {
  const auto self = stack[0].toTensor();
  auto& state = *state_of(self);
  refuse_other_stage(state);
  TESSERA_CHECK(!is_stale(state),
                "item: this is an element of a sharded tensor that has changed since. Reading it "
                "needs every rank, so take the element again.");
  const auto& spec = *state.spec;
  spec.grid().coordinates();
  if (spec.layout.is_replicated()) {
    stack = {current_shard(state).item()};
    return;
  }
  refuse_if_strict([&] { return fmt::format("to gather {}", spec.to_string()); });
  stack = {
      shard_under(self, *make_spec(spec.mesh, replicated_layout(spec.mesh, self.sizes()))).item()};
}

void equal(const OpEntry& /*entry*/, Stack& stack) {
  const auto self = stack[0].toTensor();
  const auto other = stack[1].toTensor();
  stack = {self.sizes() == other.sizes() && self.eq(other).all().item<bool>()};
}

/// Runs the op on the local shards. For ops that do not depend on their values or sizes.
void ask_shards(const OpEntry& entry, Stack& stack) {
  transform_operands(stack, [](size_t, const at::Tensor& tensor) {
    auto* state = state_of(tensor);
    return state != nullptr ? current_shard(*state) : tensor;
  });
  entry.op.callBoxed(&stack);
}

void refuse(const OpEntry& entry, Stack& /*stack*/) {
  fail(
      "{} addresses a tensor's memory, which a distributed tensor does not have in one place. Use "
      "views such as reshape and slice, or work on full_tensor() or to_local().",
      entry.name);
}

void resize(const OpEntry& entry, Stack& stack) {
  const auto self = stack[0].toTensor();
  const auto sizes =
      stack[1].isTensor() ? stack[1].toTensor().sizes().vec() : stack[1].toIntVector();
  TESSERA_CHECK(self.sizes() == sizes || state_of(self) == nullptr,
                "{}: a distributed tensor cannot be resized from {} to {}.", entry.name,
                self.sizes().vec(), sizes);
  stack = {state_of(self) == nullptr ? self.resize_(sizes) : self};
}

/// `set_`, which `torch::load` calls with a whole tensor. It copies the values, to keep the layout.
void set_from_tensor(const OpEntry& entry, Stack& stack) {
  const auto self = stack[0].toTensor();
  const auto source = stack[1].toTensor();
  if (state_of(source) != nullptr) {
    refuse(entry, stack);
  }
  TESSERA_CHECK(self.sizes() == source.sizes(),
                "{}: a tensor of shape {} cannot be loaded into a distributed one of shape {}.",
                entry.name, source.sizes().vec(), self.sizes().vec());
  stack = {self.copy_(source)};
}

/// Allows `as_strided` only on a tensor that spans its own memory, which is how autograd uses it,
/// or on a view of all that memory.
void as_strided(const OpEntry& entry, Stack& stack) {
  const auto self = stack[0].toTensor();
  auto& state = *state_of(self);
  const auto& owner = *state.owner().spec;
  const bool is_owner =
      state.spec->layout.sizes == owner.layout.sizes && state.spec->strides == owner.strides;
  const bool covers_owner = self.is_non_overlapping_and_dense() &&
                            self.numel() == product(owner.layout.sizes) &&
                            self.dtype() == state.owner().local.dtype();
  if (!(is_owner || covers_owner) || state.owner().original) {
    refuse(entry, stack);
  }
  run_by_rule(entry, stack);
}

/// Allows `as_strided_` only to change the strides of dims of size 1, as pooling a channels-last
/// tensor does.
void restride(const OpEntry& entry, Stack& stack) {
  const auto self = stack[0].toTensor();
  const auto strides = stack[2].toIntVector();
  bool moves_elements = self.sizes() != stack[1].toIntVector() ||
                        std::ssize(strides) != self.dim() || !stack[3].isNone();
  for (int64_t dim = 0; dim < self.dim() && !moves_elements; ++dim) {
    moves_elements = self.size(dim) > 1 && self.stride(dim) != strides[dim];
  }
  if (moves_elements) {
    refuse(entry, stack);
  }
  auto& state = *state_of(self);
  const auto& spec = *state.spec;
  auto view = c10::make_intrusive<TensorState>(
      current_shard(state), make_spec(spec.mesh, spec.layout, spec.marks, strides));
  view->base = state.owner().retained();
  rebind(self, wrap(std::move(view)));
  stack = {self};
}

}  // namespace

bool choose_special_handler(OpEntry& entry) {
  static const auto* const handlers = [] {
    auto* table = new std::unordered_map<std::string, OpEntry::Handler>{
        {"_local_scalar_dense", item},
        {"equal", equal},
        {"is_pinned", ask_shards},
        {"record_stream", ask_shards},
        {"resize_", resize},
        {"resize_as_", resize},
        {"as_strided", as_strided},
        {"set_.source_Tensor", set_from_tensor},
        {"is_set_to", refuse},
        {"_has_same_storage_numel", refuse},
        {"as_strided_", restride},
        {"as_strided_copy", refuse},
        {"as_strided_scatter", refuse},
    };
    for (const auto& name : split(kDecomposed)) {
      (*table)[name] = decompose;
    }
    return table;
  }();
  const auto& schema = entry.op.schema();
  const bool has_outs = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  auto found = handlers->find(entry.name);
  if (found == handlers->end() && !has_outs) {
    found = handlers->find(schema.name().substr(std::strlen("aten::")));
  }
  if (found != handlers->end()) {
    entry.handler = found->second;
  } else if (entry.op.hasTag(at::Tag::inplace_view) && !entry.rule) {
    entry.handler = refuse;
  } else {
    return false;
  }
  return true;
}

}  // namespace tessera::detail
