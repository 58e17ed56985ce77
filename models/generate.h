#pragma once

#include <tessera/models/load.h>

namespace tessera::models {

using TokenIds = std::vector<int64_t>;

struct GenerateOptions {
  /// The most new tokens of a row.
  int64_t max_tokens = 128;
  /// Zero takes the likeliest token. Otherwise tokens are sampled, alike on every mesh.
  double temperature = 0;
  /// Samples among this many of the likeliest tokens. Zero is all.
  int64_t top_k = 0;
  /// Nucleus sampling: keeps the fewest of the likeliest tokens whose probabilities add up to this.
  double top_p = 1;
  uint64_t seed = 0;
  /// A row ends at any of these tokens, which is included in the result.
  TokenIds end_tokens;
  /// Called on every rank as each token is chosen.
  std::function<void(size_t row, int64_t token)> on_token;
};

/// The new tokens that follow each prompt. Prompts may differ in length, and a row's greedy tokens
/// do not depend on the other rows. Keys and values are cached where attention computes them, so
/// they stay sharded. Every rank must call it alike. It is fastest without sequence parallelism.
std::vector<TokenIds> generate(LanguageModelImpl& model, const std::vector<TokenIds>& prompts,
                               const GenerateOptions& options = {});
/// The same for a pipelined model. The pipeline must take each batch as one micro-batch.
std::vector<TokenIds> generate(PipelinedModel& pipelined, const std::vector<TokenIds>& prompts,
                               const GenerateOptions& options = {});

/// The end-of-text tokens that a folder's generation_config.json names, or else its config.json.
TokenIds end_tokens(const std::filesystem::path& source);

}  // namespace tessera::models
