#include <tessera/dtensor/ops/row_losses.h>
#include <tessera/dtensor/rules/indices.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

/// Stacks every rank's `values`, which have one shape.
at::Tensor from_all_ranks(const at::Tensor& values, const Grid::Line* line) {
  if (line == nullptr || line->group->size() == 1) {
    return values.unsqueeze(0);
  }
  auto sizes = values.sizes().vec();
  sizes.insert(sizes.begin(), line->group->size());
  auto all = values.new_empty(sizes);
  std::vector<Message> outputs;
  for (const auto& part : all.unbind()) {
    outputs.push_back({part});
  }
  line->group->all_gather({.axis = line->name}, {values}, outputs)();
  return all;
}

}  // namespace

void check_targets(const at::Tensor& values, const at::Tensor& targets,
                   const CrossEntropyOptions& options, std::string_view operation) {
  TESSERA_CHECK(values.dim() > 0 && values.size(-1) > 0 &&
                    targets.sizes() == values.sizes().slice(0, values.dim() - 1),
                "{}: {} need targets [...], but the shapes are {} and {}.", operation,
                operation == "cross_entropy" ? "logits [..., classes]" : "features [..., width]",
                values.sizes().vec(), targets.sizes().vec());
  TESSERA_CHECK(at::isIntegralType(targets.scalar_type(), false),
                "{}: targets must be integers, not {}.", operation,
                c10::toString(targets.scalar_type()));
  TESSERA_CHECK(options.label_smoothing >= 0 && options.label_smoothing <= 1,
                "{}: label_smoothing must be between 0 and 1, not {}.", operation,
                options.label_smoothing);
}

at::Tensor flat_targets(const at::Tensor& targets, int64_t classes, int64_t ignore_index) {
  const auto ignored = targets.eq(ignore_index);
  if (targets.is_cpu()) {
    const auto wrong = targets.masked_select((targets.lt(0) | targets.ge(classes)) & ~ignored);
    TORCH_CHECK_INDEX(wrong.numel() == 0, "cross_entropy: target ", wrong[0].item<int64_t>(),
                      " is out of range for ", classes, " classes.");
  } else {
    at::_assert_async((targets.ge(0) | ignored).all(), "cross_entropy: a target is negative.");
  }
  return targets.masked_fill(ignored, -1).flatten();
}

std::pair<at::Tensor, RowSoftmax> RowSoftmax::with_losses(const at::Tensor& logits,
                                                          const at::Tensor& targets,
                                                          const Classes& classes,
                                                          double smoothing) {
  const auto ignored = targets.lt(0);
  const auto places =
      local_positions(targets.clamp_min(0), classes.held, classes.total).unsqueeze(1);
  const auto own = kernel_table().logit_statistics(logits.device(), logits, smoothing > 0);
  if (logits.size(1) > 0) {
    const auto picked = logits.gather(1, places.clamp_min(0)).masked_fill_(places.lt(0), 0);
    own[2]
        .mul_(smoothing / static_cast<double>(classes.total))
        .add_(picked.squeeze(1), 1 - smoothing);
  }
  const auto all = from_all_ranks(own, classes.line);
  const auto top = all.select(1, 0).amax(0);
  const auto mass = (all.select(1, 1) * (all.select(1, 0) - top).exp()).sum(0);
  return {(top - all.select(1, 2).sum(0) + mass.log()).masked_fill_(ignored, 0),
          {top.unsqueeze(1), mass.unsqueeze(1), places, ignored.unsqueeze(1)}};
}

at::Tensor RowSoftmax::gradient(const at::Tensor& logits, const at::Tensor& upstream,
                                int64_t classes, double smoothing, bool may_overwrite) const {
  const auto factors = upstream.unsqueeze(1).masked_fill(ignored, 0);
  const LogitGradient terms{.logits = logits,
                            .top = top,
                            .scales = factors / mass,
                            .upstream = factors,
                            .smoothing_share = smoothing / static_cast<double>(classes),
                            .columns = places.clamp_min(0),
                            .at_targets = (factors * (smoothing - 1)).masked_fill_(places.lt(0), 0),
                            .may_overwrite = may_overwrite};
  return kernel_table().logit_gradient(logits.device(), terms);
}

}  // namespace tessera::detail
