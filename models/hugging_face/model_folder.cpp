#include <set>

#include <tessera/models/exported/language_model.h>
#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

namespace fs = std::filesystem;
using Affixes = std::initializer_list<const char*>;

const char* const kIndexFile = "model.safetensors.index.json";
const char* const kConfigFile = "config.json";
const char* const kTemplatesFolder = "additional_chat_templates";

bool starts_with_any(const std::string& name, Affixes starts) {
  return std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
}

bool ends_with_any(const std::string& name, Affixes ends) {
  return std::ranges::any_of(ends, [&](const char* end) { return name.ends_with(end); });
}

bool is_vocabulary(const std::string& name) {
  return starts_with_any(name, {"tokenizer.", "tokenizer_config.", "vocab.", "merges."}) ||
         ends_with_any(name, {".model", ".spm", ".tiktoken", ".codes"});
}

/// The tokenizer's files, and the settings that go with them.
bool is_for_text(const std::string& name) {
  return is_vocabulary(name) || name.ends_with(".jinja") ||
         starts_with_any(name, {"special_tokens_map.", "added_tokens.", "chat_template.",
                                "generation_config."});
}

/// Whether an export copies this file from its source: the tokenizer's files, and the Python code
/// of a model that `transformers` itself lacks.
bool is_carried_over(const std::string& name) {
  return is_for_text(name) || name.starts_with("tokenizer") || name.ends_with(".py");
}

bool is_weights(const std::string& name) {
  return starts_with_any(name, {"model.", "model-", "pytorch_model"}) &&
         ends_with_any(name, {".safetensors", ".bin", ".index.json"});
}

/// The paths, from `folder`, of the entries in it and among its chat templates that `is_wanted`
/// picks.
std::vector<Path> entries_in(const Path& folder, bool (*is_wanted)(const std::string&)) {
  std::vector<Path> names;
  for (const Path inner : {"", kTemplatesFolder}) {
    if (is_directory(folder / inner)) {
      for (const auto& entry : fs::directory_iterator(folder / inner)) {
        if (!entry.is_directory() && is_wanted(entry.path().filename())) {
          names.push_back(inner / entry.path().filename());
        }
      }
    }
  }
  return names;
}

}  // namespace

std::vector<Path> weight_files(const Path& folder) {
  if (exists(folder / kWeightsFile)) {
    return {folder / kWeightsFile};
  }
  TESSERA_CHECK(exists(folder / kIndexFile), "{} has neither {} nor {}. {}", folder.string(),
                kWeightsFile, kIndexFile,
                exists(folder / "pytorch_model.bin")
                    ? "Pickled weights are not read: save the model again with `transformers`."
                    : "For new weights, name its config.json instead.");
  const auto index = read_json(folder / kIndexFile);
  const auto where = (folder / kIndexFile).string();
  TESSERA_CHECK(index.contains("weight_map") && index["weight_map"].is_object(),
                "{} has no \"weight_map\".", where);
  std::set<Path> files;
  for (const auto& [name, file] : index["weight_map"].items()) {
    const Path path = file.is_string() ? file.get<std::string>() : "";
    TESSERA_CHECK(!path.empty() && path.is_relative() && std::ranges::count(path, "..") == 0,
                  "{}: the file of {} must be inside the folder, but is {}.", where, name,
                  file.dump());
    files.insert(folder / path);
  }
  return {files.begin(), files.end()};
}

std::vector<Path> source_files(const Path& source) {
  if (!has_weights(source)) {
    return is_regular_file(source) ? std::vector{source} : std::vector<Path>();
  }
  std::vector<Path> files;
  for (const auto& name : entries_in(source, [](const std::string& name) {
         return is_model_file(name) || is_carried_over(name) || name.ends_with(".safetensors");
       })) {
    files.push_back(source / name);
  }
  return files;
}

bool has_tokenizer(const Path& source) {
  const bool is_config = source.filename() == kConfigFile;
  return (is_config || has_weights(source)) &&
         !entries_in(is_config ? absolute(source).parent_path() : source, is_vocabulary).empty();
}

std::vector<Path> tokenizer_files(const Path& folder) {
  auto files = entries_in(folder, is_for_text);
  std::ranges::sort(files);
  std::ranges::transform(files, files.begin(), [&](const Path& name) { return folder / name; });
  return files;
}

bool is_model_file(const std::string& name) {
  const bool is_code = starts_with_any(name, {"modeling_", "configuration_", "tokenization_"}) &&
                       name.ends_with(".py");
  return name == kConfigFile || is_weights(name) || is_for_text(name) || is_code ||
         starts_with_any(name, {"adapter_config.", "adapter_model."});
}

Companions read_companions(const models::ModelConfig& config, const Path& source) {
  if (is_exported(config)) {
    return {};
  }
  Companions files{{kConfigFile, models::config_json(config, source)}};
  if (has_weights(source)) {
    for (const auto& name : entries_in(source, is_carried_over)) {
      files[name] = MappedFile(source / name).bytes();
    }
  }
  return files;
}

bool lies_in(const Path& path, const Path& folder) {
  const auto resolved = [](const Path& given) {
    std::error_code unreachable;
    return (weakly_canonical(absolute(given), unreachable) / "").lexically_normal().string();
  };
  const auto outer = resolved(folder);
  return !outer.empty() && resolved(path).starts_with(outer);
}

void check_spares_source(const Path& folder, const Path& source) {
  TESSERA_CHECK(!folder.empty(), "cannot export: the folder's path is empty.");
  for (const auto& file : source_files(source)) {
    // The file may be a link, and then neither it nor its target may be replaced.
    for (const auto& place : {absolute(file), weakly_canonical(absolute(file))}) {
      std::error_code absent;
      TESSERA_CHECK(!equivalent(place.parent_path(), folder, absent),
                    "cannot export to {}: it holds the model's source, {}. Name a new folder.",
                    folder.string(), source.string());
    }
  }
}

UnfinishedExport::UnfinishedExport(const ExportTarget& target)
    : target_(target), hidden_(target.folder / kFolder) {
  make_folder(hidden_);
  // Keep other users out, since the files that this export replaces may be private.
  permissions(hidden_, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove);
  for (const char* part : {"new", "old"}) {
    remove_all(hidden_ / part);
    make_folder(hidden_ / part);
  }
}

UnfinishedExport::~UnfinishedExport() {
  std::error_code ignored;
  remove_all(hidden_, ignored);
}

void UnfinishedExport::publish(const std::string& index) {
  const auto& folder = target_.folder;
  std::vector<Path> names;
  for (const auto& [name, bytes] : target_.companions) {
    make_folder((hidden_ / "new" / name).parent_path());
    make_folder((folder / name).parent_path());
    write_synced(hidden_ / "new" / name, bytes);
    names.push_back(name);
  }
  std::ranges::transform(weights_, std::back_inserter(names), &Path::filename);
  if (!index.empty()) {
    write_synced(hidden_ / "new" / names.emplace_back(kIndexFile), index);
  }
  for (const auto& name : names) {
    TESSERA_CHECK(!is_directory(folder / name), "{} is a folder.", (folder / name).string());
    if (exists(folder / name)) {
      permissions(hidden_ / "new" / name, status(folder / name).permissions());
    }
  }
  if (target_.before_publishing) {
    target_.before_publishing(weights_);
  }
  // Move the old weights aside: deleting a large file takes seconds, in which the folder would have
  // no model.
  for (const auto& name :
       target_.is_adapter ? std::vector<Path>() : entries_in(folder, is_weights)) {
    rename(folder / name, hidden_ / "old" / name.filename());
  }
  if (target_.clears_earlier_model && !target_.is_adapter) {
    for (const auto& name : entries_in(folder, is_model_file)) {
      remove(folder / name);
    }
  }
  for (const auto& name : names) {
    rename(hidden_ / "new" / name, folder / name);
  }
  sync_folder(folder);
}

}  // namespace tessera::detail
