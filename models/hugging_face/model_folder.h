#pragma once

#include <functional>
#include <map>
#include <vector>

#include <tessera/models/config.h>
#include <tessera/runtime/io/file.h>

// The files of a Hugging Face folder: which they are, and how an export puts them in place.
namespace tessera::detail {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";

/// model.safetensors, or the files that its index lists.
std::vector<Path> weight_files(const Path& folder);
/// The files that are read from `source`: none for a preset, the file itself for a config, and the
/// model's files for a folder.
std::vector<Path> source_files(const Path& source);
/// Whether the folder, or that of a config.json, has a tokenizer's files.
bool has_tokenizer(const Path& source);
/// The files of the tokenizer in a folder, its chat templates included, in order.
std::vector<Path> tokenizer_files(const Path& folder);
/// Whether a file of this name, in a model's folder, is a part of that model.
bool is_model_file(const std::string& name);

/// The contents of an export's files other than the weights, by their paths within it.
using Companions = std::map<Path, std::string>;
Companions read_companions(const models::ModelConfig& config, const Path& source);

/// Whether `path` is `folder`, or lies in it at any depth, by any links. Neither need exist.
bool lies_in(const Path& path, const Path& folder);
/// Throws if an export to `folder` could replace a file of `source`.
void check_spares_source(const Path& folder, const Path& source);

struct ExportTarget {
  Path folder;
  Companions companions;
  /// Removes an earlier model's tokenizer and code too, and not only its weights.
  bool clears_earlier_model = false;
  /// Called with the finished weight files, just before anything is replaced.
  std::function<void(const std::vector<Path>&)> before_publishing;
  /// Whether the export is of adapters alone. It then leaves any model's weights in the folder.
  bool is_adapter = false;
};

/// The hidden folder in which an export is written before it is moved into place. It is inside the
/// destination, so that may be a mount point or hold other files. The destructor removes it.
class UnfinishedExport {
 public:
  static constexpr const char* kFolder = ".unfinished-export";

  explicit UnfinishedExport(const ExportTarget& target);
  ~UnfinishedExport();
  UnfinishedExport(const UnfinishedExport&) = delete;
  UnfinishedExport& operator=(const UnfinishedExport&) = delete;

  /// Where to write a file of weights.
  Path add_weights(const std::string& name) {
    return weights_.emplace_back(hidden_ / "new" / name);
  }
  /// Old weights go first and new ones come last, so the folder never loads as a mixture of two
  /// models. A file that is replaced keeps its permissions. Several files of weights need the
  /// text of an `index`.
  void publish(const std::string& index);

 private:
  const ExportTarget& target_;
  Path hidden_;
  std::vector<Path> weights_;
};

}  // namespace tessera::detail
