#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/qk_clip.h>

namespace tessera::optim {

void qk_clip(models::DecoderImpl& model, double threshold) {
  TESSERA_CHECK(threshold > 0, "qk_clip: the threshold must be positive, not {}.", threshold);
  const at::NoGradGuard no_grad;
  for (auto& block : model.blocks) {
    auto& attention = *block->self_attn;
    const auto logits = std::exchange(attention.qk_logits, {});
    // A dry run rehearses the blocks of other stages too.
    const auto* grid = detail::grid_holding(attention.o_proj->weight);
    if (logits.defined() && (grid == nullptr || grid->has_this_rank())) {
      const auto scales = (threshold / full_tensor(logits).to(at::kDouble).clamp_min(threshold))
                              .sqrt()
                              .to(at::kFloat);
      const auto keys = attention.key_heads();
      const auto key_scales =
          scales.new_ones({keys.back() + 1})
              .scatter_reduce(0, detail::send_to(scales.device(), at::tensor(keys)), scales,
                              "amin");
      attention.scale_heads(scales, key_scales);
    }
  }
}

}  // namespace tessera::optim
