#include <bit>

#include <ATen/ATen.h>

#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/training/data/packed_rows.h>
#include <tessera/training/data/token_file.h>
#include <tessera/training/token_data.h>

namespace tessera {

using namespace detail;

namespace {

constexpr int64_t kPadding = -100;

/// A permutation of 0 to `size` - 1 that needs no table: a Feistel network over the next power of
/// four, applied again until the result is in range.
uint64_t permuted(uint64_t index, uint64_t size, uint64_t key) {
  const int half = (static_cast<int>(std::bit_width(size - 1)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = index & mask;
      index = low << half | ((index >> half) ^ (mix(mix(key, round), low) & mask));
    }
  } while (index >= size);
  return index;
}

void check_suits(const TokenFile& file, const std::filesystem::path& model) {
  TESSERA_CHECK(!file.is_text() || !has_tokenizer(model),
                "{} is text, but {} comes with a tokenizer, and bytes are not its tokens. Make "
                "tokens of it with `tessera tokenize`.",
                file.name(), model.string());
}

}  // namespace

at::Tensor read_tokens(const std::filesystem::path& path, const std::filesystem::path& model) {
  const TokenFile file(path);
  check_suits(file, model);
  TESSERA_CHECK(file.size() > 0, "{} has no tokens.", path.string());
  auto result = at::empty({file.size()}, at::kLong);
  file.read(file.open(), 0, std::span(result.data_ptr<int64_t>(), file.size()));
  return result;
}

TokenData::TokenData(const DataFiles& paths, const TokenDataOptions& options) : options_(options) {
  const int64_t length = options.sequence_length;
  TESSERA_CHECK(length > 0, "TokenData: the sequence length must be positive.");
  TESSERA_CHECK(!paths.empty(), "TokenData: no file was given.");
  const int64_t least = options.pads_last_sequence ? 1 : length;
  for (const auto& path : paths) {
    if (is_token_folder(path)) {
      packed_ = packed_ ? packed_
                        : std::make_shared<PackedRows>(length, options.vocab_size,
                                                       options.packs_examples);
      packed_->add(path, options.names.contains(path) ? options.names.at(path) : path.string());
      continue;
    }
    const auto& file = *files_.emplace_back(std::make_shared<TokenFile>(path));
    check_suits(file, options.model);
    TESSERA_CHECK(file.size() > least, "{} has {} tokens, but one sequence of {} needs {}.",
                  file.name(), file.size(), least, least + 1);
    starts_.push_back(starts_.back() + (file.size() - 1 + length - least) / length);
  }
  TESSERA_CHECK(sequences() > 0, "{} has no example.",
                options.names.contains(paths[0]) ? options.names.at(paths[0]) : paths[0].string());
}

int64_t TokenData::sequences() const {
  return starts_.back() + (packed_ ? packed_->size() : 0);
}

int64_t TokenData::sequence_at(int64_t position) const {
  const int64_t index = position % sequences();
  if (!options_.shuffle_seed) {
    return index;
  }
  return static_cast<int64_t>(
      permuted(index, sequences(), mix(mix(0, *options_.shuffle_seed), position / sequences())));
}

void TokenData::check_row(const TokenFile& file, int64_t start,
                          std::span<const int64_t> row) const {
  for (int64_t index = 0; index < std::ssize(row); ++index) {
    const int64_t token = row[index];
    if (token == kPadding && file.is_signed()) {
      continue;
    }
    TESSERA_CHECK(
        token >= 0 && token < options_.vocab_size,
        "{}: token {} at position {} is outside the model's vocabulary of {}.{}", file.name(),
        token, start + index, options_.vocab_size,
        token == static_cast<uint16_t>(kPadding) || token == static_cast<uint32_t>(kPadding)
            ? " It is what an unsigned type makes of the padding -100: save the ids as int32."
            : "");
    TESSERA_CHECK(index == 0 || index == options_.sequence_length || row[index - 1] != kPadding,
                  "{}: the -100 at position {} has real tokens after it in its sequence, which "
                  "would be trained on without the token that it stands for. Give the input ids "
                  "and not the labels, and pad only the end of a sequence.",
                  file.name(), start + index - 1);
  }
}

TokenBatch TokenData::batch(int64_t position, int64_t count) const {
  TESSERA_CHECK(position >= 0 && count >= 0,
                "TokenData: the position ({}) and the count ({}) must not be negative.", position,
                count);
  const int64_t length = options_.sequence_length;
  TokenBatch batch{at::zeros({count, length}, at::kLong),
                   at::full({count, length}, kPadding, at::kLong),
                   packed_ ? at::zeros({count, length}, at::kLong) : at::Tensor()};
  std::vector<int64_t> tokens(length + 1);
  const TokenFile* last_file = nullptr;
  Descriptor opened;
  for (int64_t row = 0; row < count; ++row) {
    const int64_t sequence = sequence_at(position + row);
    const auto row_of = [&](const at::Tensor& field) {
      return std::span(field.data_ptr<int64_t>() + row * length, length);
    };
    if (sequence >= starts_.back()) {
      packed_->read(sequence - starts_.back(),
                    {row_of(batch.inputs), row_of(batch.targets), row_of(batch.documents)});
      continue;
    }
    const auto index = std::ranges::upper_bound(starts_, sequence) - starts_.begin() - 1;
    const auto& file = *files_[index];
    if (std::exchange(last_file, &file) != &file) {
      opened = file.open();
    }
    const int64_t start = (sequence - starts_[index]) * length;
    const auto values = std::span(tokens).first(std::min(length + 1, file.size() - start));
    file.read(opened, start, values);
    check_row(file, start, values);
    std::ranges::transform(values.first(std::min(length, std::ssize(values))),
                           row_of(batch.inputs).begin(),
                           [](int64_t token) { return std::max<int64_t>(token, 0); });
    std::ranges::copy(values.subspan(1), row_of(batch.targets).begin());
  }
  if (!options_.packs_examples) {
    batch.documents.reset();
  }
  return batch;
}

}  // namespace tessera
