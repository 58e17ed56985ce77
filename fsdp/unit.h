#pragma once

#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/tensor/transfer.h>

namespace tessera::detail {

/// Gathers a set of parameters in one collective when an op needs any of them.
///
/// Two units stay gathered: the one in use and the one that is expected next, whose gather starts
/// ahead. What comes next is learnt from the order of use, so no module needs a hook.
class Unit final : public Gatherer, public std::enable_shared_from_this<Unit> {
 public:
  Unit(const DeviceMesh& mesh, bool reshards_after_forward);

  /// Does nothing for a parameter that `fully_shard` has not sharded, such as an ignored one.
  void add(TensorState& parameter, uint64_t identity);
  at::Tensor gather(TensorState& state, at::ScalarType dtype) override;
  void replace(const ParameterRecord& parameter, TensorState& next) override;
  void expose(const TensorState& state) override;
  void unshard();
  void reshard();

 private:
  struct Member {
    c10::weak_intrusive_ptr<TensorState> parameter;
    const ParameterRecord* record;
    uint64_t identity;
    SpecPtr whole;
    MovePtr move;
    /// The dtype of the all-gather: the narrower one that ops have asked for, unless any op has
    /// needed the stored precision.
    at::ScalarType dtype;
    bool needs_stored_dtype = false;
    uint64_t changes = 0;
    /// A fingerprint of the shard at the last all-gather, kept once the program has had access to
    /// the shard's memory. Nothing else would reveal a write through a raw pointer.
    std::optional<uint64_t> exposed_values;
    bool is_requested = false;
    at::Tensor gathered;
  };
  struct GatherOrder;

  bool is_current();
  /// Starts the collective, unless the gathered copies are current.
  void start();
  void finish();
  void release();

  std::shared_ptr<GatherOrder> order_;
  std::vector<Member> members_;
  std::unordered_map<const TensorState*, size_t> places_;
  std::optional<Transfer> transfer_;
  bool reshards_after_forward_;
  bool is_gathered_ = false;
  bool is_held_ = false;
  /// The unit that was used after this one, keyed by the unit that was used before it. The key
  /// tells the forward pass from the backward pass.
  std::map<std::weak_ptr<Unit>, std::weak_ptr<Unit>, std::owner_less<>> successors_;
};

}  // namespace tessera::detail
