#pragma once

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/rules/signature.h>
#include <tessera/dtensor/tensor/transfer.h>

namespace tessera::detail {

/// How one op runs on operands of given specs. Every rank reaches the same decision.
struct Decision {
  /// The first three replace some operands, and then the op is decided again.
  enum class Mode : uint8_t { ChangeGrid, GatherStorage, CopyBase, Composite, View, Local };

  struct Input {
    /// Null if the operand is where the op needs it.
    MovePtr move;
    /// Moves a mutated operand back to its own layout after the op.
    MovePtr move_back;
    bool is_mutated = false;
    /// Whether its values can reach a distributed result, so that ranks must compare a plain
    /// operand. False for one that the op writes to, which may be uninitialised.
    bool is_read = true;
    /// Under the first three modes, whether this operand is replaced, and under what spec.
    SpecPtr replacement;
    /// The op runs on zeros of these sizes in place of the shard.
    std::optional<Sizes> stand_in;
  };

  struct Output {
    AxisStates axes;
    /// Dims that are empty on this rank, though the stand-ins made them otherwise.
    Sizes emptied;
    /// This rank's input is empty, so its result is filled with the reduction's identity.
    bool is_identity = false;
    /// Whether it stays contiguous, whatever `order` the other results have.
    bool is_row_major = false;
    /// Made when the op first runs, since unsharded dims take their sizes from the local result.
    SpecPtr spec;
    /// Reduces a 0-dim result.
    MovePtr reduction;
  };

  /// The strides and offset that a view op gave on a shard. A later call on a shard with the same
  /// strides and dispatch keys builds the view from them, without running the op.
  struct Window {
    c10::DispatchKeySet keys;
    Sizes base_strides;
    Sizes strides;
    int64_t offset;
  };

  explicit Decision(DeviceMesh mesh) : mesh(std::move(mesh)) {}

  Mode mode = Mode::Local;
  DeviceMesh mesh;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::optional<Window> window;
  Marks marks;
  /// Strides whose order the results follow.
  std::optional<Sizes> order;
  ReduceOp reduction = ReduceOp::Sum;
  /// The operands' layouts and this rank's regions, as the kernel or the composite sees them.
  std::vector<Layout> layouts;
  std::vector<Region> regions;
  /// The place of the argument that gives the result's sizes, and this rank's value for it.
  std::optional<std::pair<size_t, c10::IValue>> local_sizes;
  /// The rule's own code for the shards, if it has any.
  Rule::Kernel kernel;
  /// From the kernel table. It replaces LibTorch's kernel, also where `kernel` calls `run`.
  Rule::Kernel local_kernel;
  Rule::Composite composite;
  /// Describes the op's implicit communication, for strict mode. Empty if there is none.
  std::string unplanned;
  bool is_fallback = false;
  /// The op's own kernel draws from LibTorch's generator.
  bool uses_generator = false;
  bool mixes_weight_and_plain = false;
  /// The op writes to a parameter or to its gradient, which no rank may do alone.
  bool writes_weight = false;
  bool compares_ranks = false;
};

std::shared_ptr<Decision> decide(const OpEntry& entry, Stack& stack);
/// The same, kept for later calls on this thread.
std::shared_ptr<Decision> cached_decision(const OpEntry& entry, Stack& stack);

}  // namespace tessera::detail
