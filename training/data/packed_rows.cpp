#include <tessera/runtime/support/error.h>
#include <tessera/training/data/packed_rows.h>

namespace tessera::detail {
namespace {

/// examples.npy has three numbers for each example: its end among the ids, its line in the source
/// file, and whether it may be split.
constexpr int64_t kNumbersOfExample = 3;

}  // namespace

bool is_token_folder(const Path& path) {
  std::error_code unreachable;
  return std::ranges::all_of(kTokenFolderFiles,
                             [&](const char* name) { return exists(path / name, unreachable); });
}

/// Reads the examples from `first` on: 256 at most, so that memory does not grow with the data.
std::vector<PackedRows::Example> PackedRows::examples_from(const TokenFile& list, int64_t first) {
  const int64_t count = std::min<int64_t>(list.size() / kNumbersOfExample - first, 256);
  std::vector<int64_t> numbers(count * kNumbersOfExample);
  list.read(list.open(), first * kNumbersOfExample, numbers);
  std::vector<Example> examples;
  for (size_t index = 0; index < numbers.size(); index += kNumbersOfExample) {
    examples.push_back({numbers[index], numbers[index + 1], numbers[index + 2] != 0});
  }
  return examples;
}

int64_t PackedRows::longest_unsplittable(const Path& folder) {
  const TokenFile list(folder / kTokenFolderFiles[2]);
  int64_t longest = 0;
  int64_t begin = 0;
  std::vector<Example> some;
  for (int64_t first = 0; !(some = examples_from(list, first)).empty(); first += std::ssize(some)) {
    for (const auto& example : some) {
      longest = std::max(longest, example.may_split ? 0 : example.end - begin - 1);
      begin = example.end;
    }
  }
  return longest;
}

void PackedRows::add(const Path& folder, std::string name) {
  const auto& [ids, targets, examples] = kTokenFolderFiles;
  const auto& source =
      sources_.emplace_back(Source{std::move(name), TokenFile(folder / ids),
                                   TokenFile(folder / targets), TokenFile(folder / examples)});
  const auto check_whole = [&](bool holds) {
    TESSERA_CHECK(
        holds,
        "the files of the token folder {} do not fit each other. Remove it, and tokenize again.",
        folder.string());
  };
  check_whole(source.ids.size() == source.targets.size() &&
              source.examples.size() % kNumbersOfExample == 0);
  Place place{sources_.size() - 1, 0, 0};
  for (std::vector<Example> some;
       !(some = examples_from(source.examples, place.example)).empty();) {
    for (const auto& [end, line, may_split] : some) {
      check_whole(end > place.token && end <= source.ids.size());
      const int64_t places = end - place.token - 1;
      TESSERA_CHECK(
          may_split || places <= length_,
          "{}, line {}: the example has {} tokens, and would have to be cut to fit --seq {}. "
          "Give --seq {} or more, or take it out.",
          source.name, line, places + 1, length_, places);
      if (places <= room_) {
        room_ -= places;
      } else {
        for (; place.token < end - 1; place.token += length_) {
          starts_.push_back(place);
        }
        room_ = shares_rows_ ? place.token - (end - 1) : 0;
      }
      place = {place.source, place.example + 1, end};
    }
  }
  check_whole(place.token == source.ids.size());
}

void PackedRows::read_piece(const Source& source, int64_t line, int64_t first, int64_t count,
                            const Row& row, int64_t offset) const {
  std::vector<int64_t> ids(count + 1);
  std::vector<int64_t> is_target(count + 1);
  source.ids.read(source.ids.open(), first, ids);
  source.targets.read(source.targets.open(), first, is_target);
  for (const int64_t token : ids) {
    TESSERA_CHECK(token >= 0 && token < vocab_size_,
                  "{}, line {}: the token {} is outside the model's vocabulary of {}. Is the "
                  "tokenizer the model's?",
                  source.name, line, token, vocab_size_);
  }
  for (int64_t index = 0; index < count; ++index) {
    row.inputs[offset + index] = ids[index];
    row.documents[offset + index] = offset + 1;
    if (is_target[index + 1] != 0) {
      row.targets[offset + index] = ids[index + 1];
    }
  }
}

void PackedRows::read(int64_t index, const Row& row) const {
  const Place next = index + 1 < size() ? starts_[index + 1] : Place{sources_.size(), 0, 0};
  int64_t offset = 0;
  for (Place place = starts_[index]; place < next;) {
    const auto& source = sources_[place.source];
    const auto some = examples_from(source.examples, place.example);
    if (some.empty()) {
      place = {place.source + 1, 0, 0};
    }
    for (auto example = some.begin(); example != some.end() && place < next; ++example) {
      const int64_t count = std::min(example->end - place.token - 1, length_ - offset);
      read_piece(source, example->line, place.token, count, row, offset);
      offset += count;
      place = {place.source, place.example + 1, example->end};
    }
  }
}

}  // namespace tessera::detail
