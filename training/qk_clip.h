#pragma once

#include <tessera/models/decoder.h>

namespace tessera::optim {

/// QK-clip, to follow a step. Where a head's largest logit exceeds `threshold`, its rows of
/// `q_proj` and `k_proj` are scaled by sqrt(threshold / logit). A shared key head takes the
/// smallest scale. It uses up each attention's `qk_logits`, which `tracks_qk_logits` fills.
void qk_clip(models::DecoderImpl& model, double threshold = 100);

}  // namespace tessera::optim
