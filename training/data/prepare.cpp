#include <cstring>

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <sys/file.h>
#include <unistd.h>

#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/runtime/io/npy.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/data/checksum.h>
#include <tessera/training/data/packed_rows.h>
#include <tessera/training/data/prepare.h>
#include <tessera/training/data/tokenizer.h>
#include <tessera/training/data/vocabulary_note.h>

namespace tessera::detail {
namespace {

constexpr const char* kBytesTokenizer = "bytes";

std::string extension_of(const Path& file) {
  auto extension = file.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  return extension;
}

bool is_named_as_records(const Path& file) {
  const auto extension = extension_of(file);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

/// "ids", or a form that text_tool.py reads.
std::string form_of(const Path& file) {
  const auto extension = extension_of(file);
  if (is_token_folder(file) || extension == ".npy" || is_npy(MappedFile(file).bytes())) {
    return "ids";
  }
  if (is_named_as_records(file)) {
    return "records";
  }
  return extension == ".parquet" ? "parquet" : "text";
}

/// A file of rows would be learned as one text, with its commas and braces, and with its prompts
/// as targets.
void check_is_plain_text(const Path& file) {
  const auto extension = extension_of(file);
  TESSERA_CHECK(extension != ".csv" && extension != ".tsv",
                "{} is a table, whose columns are not read. Convert it to JSON Lines or Parquet, "
                "or rename it to end in .txt to take it as one text.",
                file.string());
  TESSERA_CHECK(!is_named_as_records(file.stem()),
                "{} would be taken as one text, and not as records. Rename it to {}, or to {}.txt "
                "if it is text.",
                file.string(), file.stem().string(), file.stem().stem().string());
}

/// It has no ".json", since a data set's folder often has settings in such files.
constexpr std::array<std::string_view, 6> kDataExtensions{".jsonl", ".md",      ".ndjson",
                                                          ".npy",   ".parquet", ".txt"};

/// A folder's files at any depth, without hidden ones and README.md.
struct FolderListing {
  std::set<Path> data;
  std::set<Path> others;
};

FolderListing list_folder(const Path& path) {
  FolderListing found;
  for (std::filesystem::recursive_directory_iterator entry(path), end; entry != end; ++entry) {
    const auto name = entry->path().filename().string();
    if (name.starts_with('.') || is_token_folder(*entry)) {
      entry.disable_recursion_pending();
    }
    if (name.starts_with('.') || name == "README.md") {
      continue;
    }
    if (is_token_folder(*entry)) {
      found.data.insert(*entry);
    } else if (!entry->is_directory()) {
      const bool is_data = std::ranges::count(kDataExtensions, extension_of(name)) > 0;
      (is_data ? found.data : found.others).insert(*entry);
    }
  }
  return found;
}

bool is_folder_of_files(const Path& path) {
  return is_directory(path) && !is_token_folder(path);
}

/// Adds a file, or a folder's data files in the order of their names.
void list_data(const Path& path, DataFiles& files) {
  if (!is_folder_of_files(path)) {
    files.push_back(path);
    return;
  }
  const auto found = list_folder(path).data;
  TESSERA_CHECK(!found.empty(),
                "the folder {} has no file that ends in {}. Name any other file itself.",
                path.string(), fmt::join(kDataExtensions, ", "));
  files.insert(files.end(), found.begin(), found.end());
}

uint64_t checksum_of_file(const Path& path, uint64_t sum) {
  constexpr size_t kChunk = 1 << 24;
  const MappedFile file(path);
  for (size_t first = 0; first < file.bytes().size(); first += kChunk) {
    const auto chunk = file.bytes().substr(first, kChunk);
    sum = checksum_of(chunk, sum);
    file.drop_pages(chunk);
  }
  return sum;
}

Path token_cache() {
  for (const auto& [variable, inner] :
       {std::pair("TESSERA_CACHE", "tokens"), std::pair("XDG_CACHE_HOME", "tessera/tokens"),
        std::pair("HOME", ".cache/tessera/tokens")}) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0') {
      auto folder = Path(value) / inner;
      // Tokens are as private as the text that they stand for.
      if (!exists(folder)) {
        make_folder(folder);
        permissions(folder, std::filesystem::perms::owner_all);
      }
      return folder;
    }
  }
  fail("there is no folder to keep tokens in. Name one in TESSERA_CACHE.");
}

/// Fills `folder` under a lock, unless another process has. It is renamed into place when it is
/// complete.
void fill_cache(const Path& folder, const std::function<void(const Path&)>& write) {
  const Descriptor lock(
      open((folder.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  TESSERA_CHECK(lock, "cannot write to {}: {}. Name another cache in TESSERA_CACHE.",
                folder.parent_path().string(), std::strerror(errno));
  TEMP_FAILURE_RETRY(flock(lock.get(), LOCK_EX));
  if (!exists(folder)) {
    const Path unfinished = folder.string() + ".unfinished";
    const auto remove_unfinished = c10::make_scope_exit([&] {
      std::error_code ignored;
      remove_all(unfinished, ignored);
    });
    make_folder(unfinished);
    write(unfinished);
    rename(unfinished, folder);
  }
}

}  // namespace

Path tokenizer_folder(const Path& given, const Path& model) {
  if (given == kBytesTokenizer || (given.empty() && !has_tokenizer(model))) {
    return {};
  }
  const auto& source = given.empty() ? model : given;
  TESSERA_CHECK(has_tokenizer(source),
                "--tokenizer must be \"bytes\" or a folder with a tokenizer's files, but is {}.",
                given.string());
  return is_directory(source) ? source : absolute(source).parent_path();
}

void note_skipped_files(const DataFiles& paths) {
  constexpr size_t kMostNamed = 5;
  for (const auto& path : paths) {
    std::vector<std::string> names;
    for (const auto& file :
         is_folder_of_files(path) ? list_folder(path).others : std::set<Path>()) {
      if (std::ranges::count(paths, file) == 0) {
        names.push_back(file.lexically_relative(path));
      }
    }
    if (const size_t count = names.size(); count > 0) {
      names.resize(std::min(count, kMostNamed));
      tell_user(fmt::format(
          "Note: skipping {}{} in {}. A folder stands for its {} files, so name any other itself.",
          fmt::join(names, ", "),
          count > kMostNamed ? fmt::format(" and {} more", count - kMostNamed) : "", path.string(),
          fmt::join(kDataExtensions, ", ")));
    }
  }
}

PreparedData prepare_data(const DataFiles& paths, const Path& tokenizer, const Path& model,
                          const std::string& encoding) {
  PreparedData prepared;
  for (const auto& path : paths) {
    list_data(path, prepared.files);
  }
  const auto vocabulary = tokenizer_folder(tokenizer, model);
  Tokenizer python(vocabulary);
  VocabularyNote note(vocabulary);
  std::optional<uint64_t> method;
  for (auto& file : prepared.files) {
    const auto form = form_of(file);
    if (form == "ids") {
      if (!vocabulary.empty() && is_token_folder(file)) {
        note.check(file);
      }
      continue;
    }
    if (vocabulary.empty()) {
      TESSERA_CHECK(
          form == "text" || extension_of(file) == ".json" || tokenizer == kBytesTokenizer,
          "{} holds records, which need a tokenizer, and the model has none. Name a folder "
          "with --tokenizer, or train on the file's own bytes with --tokenizer bytes.",
          file.string());
      TESSERA_CHECK(encoding == "utf-8",
                    "--encoding needs a tokenizer. Text that is read as bytes must be UTF-8.");
      continue;
    }
    if (form == "text") {
      check_is_plain_text(file);
    }
    if (!method) {
      method = checksum_of(text_tool_source(), checksum_of(encoding));
      for (const auto& part : tokenizer_files(vocabulary)) {
        method = checksum_of_file(part, checksum_of(part.filename().string(), *method));
      }
    }
    const auto folder = token_cache() / in_hex(checksum_of_file(file, checksum_of(form, *method)));
    if (!exists(folder)) {
      fill_cache(folder, [&](const Path& unfinished) {
        // A tokenizer that cannot be loaded is reported before any progress.
        python.ask(nlohmann::json::object());
        tell_user(fmt::format("Tokenizing {}", file.string()));
        python.ask(
            {{"file", file}, {"form", form}, {"encoding", encoding}, {"folder", unfinished}});
        note.write_to(unfinished);
      });
    }
    prepared.names[folder] = std::exchange(file, folder).string();
  }
  return prepared;
}

}  // namespace tessera::detail
