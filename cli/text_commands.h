#pragma once

#include <tessera/models/generate.h>
#include <tessera/training/train_options.h>

// `tessera generate` and `tessera tokenize`.
namespace tessera::cli {

struct GenerateRequest {
  std::vector<std::string> prompts;
  bool is_chat = false;
  /// The system message of a chat.
  std::optional<std::string> system;
  models::GenerateOptions options;
  /// `options.max_tokens` is only the default, and falls to what the model has positions for.
  bool fits_model = false;
  bool as_json = false;
};

/// Runs on every rank. Rank 0 prints the text as it comes.
void generate_text(const World& world, const TrainOptions& options, GenerateRequest request);

/// Fills the cache with the tokens of `options.data`, and copies them to `output` if it is given.
void tokenize_data(const TrainOptions& options, const std::filesystem::path& output);

}  // namespace tessera::cli
