#pragma once

#include <tessera/training/token_data.h>

namespace tessera::detail {

/// The folder of the tokenizer that `--tokenizer` and `--model` choose. Empty stands for bytes.
std::filesystem::path tokenizer_folder(const std::filesystem::path& given,
                                       const std::filesystem::path& model);

/// Tells the user of the files in these folders that are left out for the ends of their names.
void note_skipped_files(const DataFiles& paths);

/// Data that TokenData can read.
struct PreparedData {
  DataFiles files;
  /// For each token folder in the cache, the name of the file that it was made from.
  std::map<std::filesystem::path, std::string> names;
};

/// Lists the files of each folder, and replaces each file of text or records by a token folder from
/// the cache, which it fills if need be. Processes that share the cache tokenize a file only once.
/// `tokenizer` and `model` are as for `tokenizer_folder`.
PreparedData prepare_data(const DataFiles& paths, const std::filesystem::path& tokenizer,
                          const std::filesystem::path& model, const std::string& encoding);

}  // namespace tessera::detail
