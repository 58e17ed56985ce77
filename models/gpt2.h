#pragma once

#include <tessera/models/language_model.h>

namespace tessera::models {

/// GPT-2. Between blocks, activations are rows [batch * length, width]. Its four Conv1D layers are
/// Linear here, so their weights are the transposes of Hugging Face's, and the rows of "c_attn" are
/// ordered as (query, key, value) x head x channel.
LanguageModel gpt2(const Gpt2Config& config);

}  // namespace tessera::models
