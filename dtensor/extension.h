#pragma once

#include <functional>

#include <tessera/runtime/comm/grid.h>
#include <tessera/runtime/support/region.h>
#include <tessera/runtime/support/tensors.h>

// All that models, optimizers and checkpoints may use of a distributed tensor's insides. Each
// function takes plain tensors too, as held whole by this rank, unless it says otherwise.
// `is_dry_run(world)` comes with this header.
namespace tessera::detail {

// Where a tensor lies.

/// The mesh that the tensor is on, as it was before any slicing. Null for a plain tensor.
const Grid* grid_holding(const at::Tensor& tensor);
/// The axes of that grid along which the tensor is sharded.
AxisMask sharded_axes(const at::Tensor& tensor);
/// Whether any axis shards this dim, which may be counted from the end.
bool is_sharded(const at::Tensor& tensor, int64_t dim);
/// Whether the shard is in the host's memory, though the tensor counts as on the world's device.
bool is_offloaded(const at::Tensor& tensor);
/// The elements that this rank holds.
Region local_region(const at::Tensor& tensor);
/// The ranks that hold the same elements of a distributed tensor as this one, itself included.
const Group& replica_group(const at::Tensor& tensor);

// This rank's values.

/// The shard, or a plain tensor itself, without autograd history.
at::Tensor local_values(const at::Tensor& tensor);
/// Records a write to `local_values`, so that copies of the tensor are refreshed. Every rank must
/// call it after such a write.
void mark_written(const at::Tensor& tensor);
/// Replaces the tensor's values. `source` is given the region that this rank holds, and returns
/// those elements in row-major order. A deferred tensor's initializer is dropped without running.
void overwrite(const at::Tensor& tensor, const std::function<at::Tensor(const Region&)>& source);
/// A tensor whose values come from such a `source`. Under a DeferredInit a large one is replicated
/// on its mesh, and `source` is asked only for the region that this rank holds at the first use.
at::Tensor filled_from(at::IntArrayRef sizes, at::ScalarType dtype,
                       std::function<at::Tensor(const Region&)> source);
/// `normal_`, except that a plain tensor gets the values that a distributed one would.
void draw_normal(const at::Tensor& tensor, double mean, double deviation);

// Tensors in other layouts.

/// The tensor with its Partial axes reduced, or the tensor itself if it has none.
at::Tensor without_partials(const at::Tensor& tensor);
/// The values of `tensor` in the layout of `model`, or `tensor` itself if it has that already.
/// Records of collectives show `operation`, which must outlive the result.
at::Tensor laid_out_as(const at::Tensor& tensor, const at::Tensor& model,
                       std::string_view operation);
/// `at::zeros_like`, except that it does not initialise a deferred `model`.
at::Tensor zeros_laid_out_as(const at::Tensor& model);
/// The same for a distributed `model`, but the zeros take no memory until they are first used.
at::Tensor deferred_zeros_like(const at::Tensor& model);
/// Whether `deferred_zeros_like` made the tensor, and nothing has used it since.
bool is_deferred_zeros(const at::Tensor& tensor);
/// Whether `tensor` took its layout from `model`, and `model` has not been placed anew since.
bool follows_layout_of(const at::Tensor& tensor, const at::Tensor& model);

/// Gathers each tensor onto one of the ranks that shard it, runs `function` on it there, and
/// returns this rank's shard of each result. The tensors are dealt to the ranks in turn.
/// `shards[i]` is this rank's shard of a tensor laid out as the distributed `models[i]`. `function`
/// must keep the shape, and gets an empty tensor on the other ranks.
/// With `by_slices`, the ranks divide the first dim of each tensor, and `function` gets such a
/// part.
Tensors map_on_owners(const Tensors& models, const Tensors& shards,
                      const std::function<at::Tensor(const at::Tensor& whole)>& function,
                      bool by_slices = false);

// Updates, which replicas may share (see `share_updates`).

/// A tensor that is laid out as the parameter's gradient and its optimizer state are. Unless
/// replicas share the update, it is the parameter.
at::Tensor update_model_of(const at::Tensor& parameter);
/// The part of the parameter's `local_values` that this rank updates.
at::Tensor values_to_update(const at::Tensor& parameter);
/// Gives each replica the parts that the others have updated.
void exchange_updates(const Tensors& parameters);

/// Claims that all ranks update these parameters with the same `number`, such as a learning rate.
/// Their next collective throws if the numbers differ.
void claim_setting(const Tensors& parameters, double number);

/// Copies of fp32 parameters on a GPU in Autocast's dtype. An optimizer writes them while it has
/// the new values at hand, which saves the next forward pass its casts. It is for a loop that
/// writes parameters only in ways that `version_of` counts, and that never writes to a cast of one.
class WeightCopies {
 public:
  struct State;

  explicit WeightCopies(at::ScalarType dtype);

  /// While the result lives, this thread's cast of one of the parameters, or of a view of one,
  /// gives a view of its copy, unless the parameter has been written since the copy was.
  [[nodiscard]] std::shared_ptr<void> lend(const Tensors& parameters);

  /// The copy that an update must fill, with the strides of the parameter's shard. Undefined unless
  /// the parameter has been cast under `lend`.
  at::Tensor start_writing(const at::Tensor& parameter);
  /// Says that those copies equal their parameters. It must follow `mark_written`.
  void finish_writing();

 private:
  std::shared_ptr<State> state_;
};

/// While the result lives, this thread's ops on large CPU tensors allocate their results and
/// compute nothing. A MemoryMeter must live too, whose memory costs nothing until it is written.
[[nodiscard]] std::shared_ptr<void> skip_values();

}  // namespace tessera::detail
