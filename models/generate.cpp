#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/models/exported/language_model.h>
#include <tessera/models/generate.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::models {
namespace {

/// From a batch to the whole logits of its last position, [rows, 1, vocabulary].
using LastLogits = std::function<at::Tensor(const Batch& batch)>;

/// Samples by Gumbel-max, with noise that is indexed by the token's id. A search in the cumulative
/// probabilities would be more sensitive to how each mesh rounds the logits.
int64_t choose_token(const at::Tensor& logits, const GenerateOptions& options, uint64_t key) {
  TESSERA_CHECK(logits.max().isfinite().item<bool>(),
                "generate: the model's logits are not finite.");
  if (options.temperature == 0) {
    return logits.argmax().item<int64_t>();
  }
  auto scores = (logits.to(at::kDouble) - logits.max()) / options.temperature;
  if (options.top_k > 0 && options.top_k < scores.numel()) {
    scores.masked_fill_(scores < std::get<0>(scores.topk(options.top_k)).min(), -INFINITY);
  }
  if (options.top_p < 1) {
    const auto sorted = std::get<0>(scores.sort(0, /*descending=*/true));
    const auto last = (sorted.softmax(0).cumsum(0) < options.top_p).sum().item<int64_t>();
    scores.masked_fill_(scores < sorted[std::min(last, sorted.numel() - 1)], -INFINITY);
  }
  const auto levels = at::rand(scores.sizes(), at::detail::createCPUGenerator(key), at::kDouble);
  return (scores - levels.log().neg().log()).argmax().item<int64_t>();
}

/// The rows so far, padded on the left so that their last tokens line up.
class GrowingRows {
 public:
  GrowingRows(const std::vector<TokenIds>& prompts, int64_t max_tokens)
      : length_(std::ssize(std::ranges::max(prompts, {}, &TokenIds::size))),
        tokens_(at::zeros({std::ssize(prompts), length_ + max_tokens}, at::kLong)),
        is_real_(at::ones_like(tokens_)) {
    for (int64_t row = 0; row < std::ssize(prompts); ++row) {
      const int64_t padding = length_ - std::ssize(prompts[row]);
      tokens_[row].slice(0, padding, length_).copy_(at::tensor(prompts[row]));
      is_real_[row].slice(0, 0, padding).zero_();
    }
    positions_ = (is_real_.cumsum(1) - 1).clamp_min(0);
  }

  int64_t length() const { return length_; }
  int64_t capacity() const { return tokens_.size(1); }
  bool has_row_of(int64_t length) const {
    return positions_.select(1, length_ - 1).eq(length - 1).any().item<bool>();
  }
  void append(const TokenIds& tokens) { tokens_.select(1, length_++).copy_(at::tensor(tokens)); }

  /// The tokens from index `first` on, with a padding mask over the first `keys` positions.
  Batch batch(int64_t first, int64_t keys) const {
    Batch fields{{"inputs", tokens_.slice(1, first, length_).contiguous()},
                 {"position_ids", positions_.slice(1, first, length_).contiguous()}};
    if (!is_real_.all().item<bool>()) {
      fields["attention_mask"] = is_real_.slice(1, 0, keys).contiguous();
    }
    return fields;
  }

 private:
  int64_t length_;
  at::Tensor tokens_;
  at::Tensor is_real_;
  at::Tensor positions_;
};

void check_request(const LanguageModelImpl& model, const std::vector<TokenIds>& prompts,
                   const GenerateOptions& options) {
  TESSERA_CHECK(options.max_tokens >= 0 && options.temperature >= 0 && options.top_k >= 0 &&
                    options.top_p > 0 && options.top_p <= 1,
                "generate: max_tokens, temperature and top_k must not be negative, and top_p must "
                "be in (0, 1].");
  const auto longest = model.config().outline().longest_sequence.value_or(INT64_MAX);
  TESSERA_CHECK(!prompts.empty(), "generate: there is no prompt.");
  for (const auto& prompt : prompts) {
    TESSERA_CHECK(!prompt.empty(), "generate: a prompt has no token.");
    TESSERA_CHECK(
        std::ssize(prompt) + options.max_tokens - 1 <= longest,
        "generate: a prompt of {} tokens and {} new ones are more than the model's {} positions.",
        prompt.size(), options.max_tokens, longest);
    const auto [least, most] = std::ranges::minmax(prompt);
    TESSERA_CHECK(least >= 0 && most < model.vocab_size(),
                  "generate: the token {} is outside the model's vocabulary of {}.",
                  least < 0 ? least : most, model.vocab_size());
  }
}

std::vector<TokenIds> generate_with(LanguageModelImpl& model, at::Device device,
                                    const LastLogits& last_logits,
                                    const std::vector<TokenIds>& prompts,
                                    const GenerateOptions& options) {
  check_request(model, prompts, options);
  const at::NoGradGuard no_grad;
  const auto restore = c10::make_scope_exit([&model, was_training = model.is_training()] {
    model.cache.reset();
    model.train(was_training);
  });
  model.eval();
  const auto longest_short = model.config().outline().longest_short_sequence;
  GrowingRows rows(prompts, options.max_tokens);
  std::vector<TokenIds> results(prompts.size());
  std::vector<bool> has_ended(prompts.size());
  for (int64_t step = 0; step < options.max_tokens && std::ranges::count(has_ended, false) > 0;
       ++step) {
    const bool fills_cache = step == 0 || (longest_short && rows.has_row_of(*longest_short + 1));
    const int64_t last = rows.length() - 1;
    if (fills_cache) {
      model.cache = std::make_shared<KeyValueCache>(rows.capacity());
    } else {
      model.cache->next_index = detail::send_to(device, at::full({1}, last, at::kLong));
    }
    const auto logits =
        last_logits(fills_cache ? rows.batch(0, rows.length()) : rows.batch(last, rows.capacity()))
            .cpu();
    TokenIds chosen(prompts.size());
    for (size_t row = 0; row < prompts.size(); ++row) {
      if (!has_ended[row]) {
        const uint64_t key = detail::mix(detail::mix(detail::mix(0, options.seed), row), step);
        results[row].push_back(
            chosen[row] = choose_token(logits[static_cast<int64_t>(row)][0], options, key));
        has_ended[row] = std::ranges::count(options.end_tokens, chosen[row]) > 0;
        if (options.on_token) {
          options.on_token(row, chosen[row]);
        }
      }
    }
    rows.append(chosen);
  }
  return results;
}

}  // namespace

std::vector<TokenIds> generate(LanguageModelImpl& model, const std::vector<TokenIds>& prompts,
                               const GenerateOptions& options) {
  const auto device = model.parameters().at(0).device();
  const auto last_logits = [&](const Batch& batch) {
    const auto field = [&](const char* name) {
      return batch.contains(name) ? detail::send_to(device, batch.at(name)) : at::Tensor();
    };
    return full_tensor(
        model.forward(field("inputs"), field("attention_mask"), field("position_ids")));
  };
  return generate_with(model, device, last_logits, prompts, options);
}

std::vector<TokenIds> generate(PipelinedModel& pipelined, const std::vector<TokenIds>& prompts,
                               const GenerateOptions& options) {
  auto& pipeline = pipelined.pipeline;
  const auto last_logits = [&](const Batch& batch) { return pipeline.forward(batch).at(0); };
  return generate_with(*pipelined.model, pipeline.mesh().world().device(), last_logits, prompts,
                       options);
}

TokenIds end_tokens(const std::filesystem::path& source) {
  for (const auto& file : {source / "generation_config.json", source / "config.json", source}) {
    if (is_regular_file(file) && !detail::is_exported(file)) {
      const auto given = detail::read_json(file)["eos_token_id"];
      const auto list = given.is_array() ? given : nlohmann::json::array({given});
      if (!given.is_null()) {
        TESSERA_CHECK(std::ranges::all_of(list, &nlohmann::json::is_number_integer),
                      "{}: eos_token_id must be a whole number or a list of them.", file.string());
        return list.get<TokenIds>();
      }
    }
  }
  return {};
}

}  // namespace tessera::models
