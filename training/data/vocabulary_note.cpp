#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/data/checksum.h>
#include <tessera/training/data/vocabulary_note.h>

namespace tessera::detail {
namespace {

constexpr const char* kVocabularyNoteFile = "vocabulary.checksum";

/// It leaves out chat templates and settings, which change no token's meaning.
uint64_t checksum_of_vocabulary(const Path& tokenizer) {
  uint64_t sum = 0;
  if (const auto whole = tokenizer / "tokenizer.json"; exists(whole)) {
    auto json = read_json(whole);
    sum = checksum_of(json["model"]["vocab"].dump());
    for (auto& token : json["added_tokens"]) {
      sum = checksum_of(token["id"].dump() + token["content"].dump(), sum);
    }
    return sum;
  }
  for (const auto& file : tokenizer_files(tokenizer)) {
    const auto extension = file.extension();
    if (file.stem() == "vocab" || file.stem() == "added_tokens" ||
        (extension != ".json" && extension != ".jinja")) {
      sum = checksum_of(MappedFile(file).bytes(), sum);
    }
  }
  return sum;
}

}  // namespace

const std::string& VocabularyNote::text() {
  if (!text_) {
    text_ = in_hex(checksum_of_vocabulary(tokenizer_)) + "\n";
  }
  return text_.value();
}

void VocabularyNote::write_to(const Path& token_folder) {
  write_synced(token_folder / kVocabularyNoteFile, text());
}

void VocabularyNote::check(const Path& token_folder) {
  const auto note = token_folder / kVocabularyNoteFile;
  TESSERA_CHECK(!exists(note) || MappedFile(note).bytes() == text(),
                "{} was made with another tokenizer than that of {}. Tokenize the text again for "
                "this model, or name the tokenizer that made it with --tokenizer.",
                token_folder.string(), tokenizer_.string());
}

}  // namespace tessera::detail
