#include <ATen/ATen.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/runtime/support/values.h>

// The fused kernel of an EmbeddingBag needs the whole table. Where that is sharded, the bags are
// made of a lookup and a sum, which leave it where it is.
namespace tessera::detail {
namespace {

enum BagMode : uint8_t { kSum, kMean, kMax };

/// Whether the call is valid, and a lookup and a sum can serve it. Others go to LibTorch's kernel.
bool is_ordinary(const OpCall& call, const at::Tensor& offsets, int64_t bags) {
  const auto table = call.tensor("weight");
  const auto indices = call.tensor("indices");
  const auto factors = call.tensor("per_sample_weights");
  const int64_t mode = call["mode"].toInt();
  const bool has_fit_factors =
      !factors.defined() ||
      (mode == kSum && factors.sizes() == indices.sizes() && factors.dtype() == table.dtype());
  return table.dim() == 2 && table.is_floating_point() && indices.dim() == 1 &&
         indices.numel() > 0 && offsets.dim() == 1 && bags > 0 && mode >= kSum && mode <= kMax &&
         has_fit_factors && !call.flag("scale_grad_by_freq") &&
         (!offsets.is_cpu() ||
          (offsets[0].item<int64_t>() == 0 && offsets[-1].item<int64_t>() <= indices.numel()));
}

/// For each bag and feature, the place of the first row that has the largest value. An empty bag
/// gets the number of rows.
at::Tensor places_of_largest(const at::Tensor& rows, const at::Tensor& bag_of_row, int64_t bags) {
  const Sizes shape{bags, rows.size(1)};
  const auto targets = bag_of_row.unsqueeze(1).expand_as(rows);
  const auto largest =
      at::full(shape, -INFINITY, rows.options()).scatter_reduce(0, targets, rows, "amax");
  const auto places = at::arange(rows.size(0), bag_of_row.options()).unsqueeze(1);
  const auto holders =
      at::where(rows.eq(largest.gather(0, targets)) | rows.isnan(), places, rows.size(0));
  return at::full(shape, rows.size(0), places.options())
      .scatter_reduce(0, targets, holders, "amin");
}

Tensors bags_of_lookups(const BoundCall& call) {
  const auto table = call.tensor("weight");
  if (state_of(table) == nullptr || lasting_cuts(table).is_replicated()) {
    return {};
  }
  const auto offsets = full_tensor(call.tensor("offsets")).to(at::kLong).contiguous();
  const int64_t bags = offsets.numel() - (call.flag("include_last_offset") ? 1 : 0);
  if (!is_ordinary(call, offsets, bags)) {
    return {};
  }
  const auto indices = call.tensor("indices");
  const int64_t count = indices.numel();
  // Padding, and indices past the last offset, go into one more bag, which is dropped.
  auto bag_of_row =
      at::searchsorted(offsets, at::arange(count, offsets.options()), false, /*right=*/true) - 1;
  if (call.has("padding_idx")) {
    const int64_t padding = c10::maybe_wrap_dim(call["padding_idx"].toInt(), table.size(0));
    bag_of_row = at::where(indices.eq(padding), bags, bag_of_row);
  }
  const auto sizes = at::zeros({bags + 1}, offsets.options())
                         .index_add(0, bag_of_row, at::ones_like(bag_of_row))
                         .slice(0, 0, bags);
  auto rows = widened(at::embedding(table, indices));
  if (call["mode"].toInt() == kMax) {
    const auto& spec = *state_of(rows)->spec;
    rows = conform(rows, make_spec(spec.mesh, spec.layout.reduced()), "embedding_bag");
    const auto places = places_of_largest(rows.detach(), bag_of_row, bags + 1).slice(0, 0, bags);
    const auto found = places.clamp_max(count - 1);
    return {rows.gather(0, found).masked_fill(places.eq(count), 0).to(table.scalar_type()),
            bag_of_row, sizes, indices.index({found}).masked_fill(places.eq(count), 0)};
  }
  if (call.has("per_sample_weights")) {
    rows = rows * call.tensor("per_sample_weights").unsqueeze(1);
  }
  const auto sums = at::zeros({bags + 1, table.size(1)}, rows.options())
                        .index_add(0, bag_of_row, rows)
                        .slice(0, 0, bags);
  // A Partial sum passes through a product, but not through a division by a tensor.
  const auto result =
      call["mode"].toInt() == kMean
          ? sums * sizes.clamp_min(1).unsqueeze(1).to(sums.scalar_type()).reciprocal()
          : sums.clone();
  return {result.to(table.scalar_type()), bag_of_row, sizes, sizes};
}

}  // namespace

void intercept_bags() {
  intercept("embedding_bag", bags_of_lookups);
  intercept("embedding_bag.padding_idx", bags_of_lookups);
}

}  // namespace tessera::detail
