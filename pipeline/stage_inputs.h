#pragma once

#include <tessera/pipeline/mailbox.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// The tensors of a shipment, with each repeated one in all its places.
Tensors tensors_in(const Parcels& parcels);

/// Makes aliases among a stage's tensors behave as in one process. A tensor that is listed twice
/// stays one tensor. Two views of one tensor arrive as two copies, so neither may be written.
class StageInputs {
 public:
  /// Fills `tensors` with copies of what was received, since a segment may write to them.
  StageInputs(const Parcels& received, Tensors& tensors);

  /// Throws if the stage, which begins at `segment`, has written to such a view.
  void refuse_lost_writes(const std::string& segment) const;
  /// The stage's outputs as a shipment for the next one.
  Parcels pack(const Tensors& outputs) const;

 private:
  struct View {
    size_t index;
    at::Tensor tensor;
    uint64_t version;
  };

  bool shares_memory(const at::Tensor& left, const at::Tensor& right) const;

  std::vector<View> views_;
};

}  // namespace tessera::detail
