#pragma once

#include <list>

#include <tessera/models/language_model.h>
#include <tessera/plans/state_dict.h>
#include <tessera/runtime/io/safetensors.h>

namespace tessera::detail {

/// The model's parameters and buffers, without those of its adapters.
StateDict base_state(const models::LanguageModelImpl& model);
/// Whether the model's tensor of this name is stored with its two dims swapped.
bool is_stored_transposed(const models::LanguageModelImpl& model, const std::string& name,
                          size_t ndim);

/// A tensor of a file that holds one of the model's, or some rows of one expert of a stack.
struct StoredPart {
  std::string name;
  Sizes sizes;
  std::optional<int64_t> expert;
  Interval rows{};
};

/// How the model's tensor of this name and shape may be stored. An export uses the first form.
std::vector<std::vector<StoredPart>> stored_forms(const models::LanguageModelImpl& model,
                                                  const std::string& name, const Sizes& sizes);

/// A folder's tensors, under names that have the model's prefix.
class StoredWeights {
 public:
  StoredWeights(const models::LanguageModelImpl& model, const Path& folder);

  /// The one of the `stored_forms` that the folder uses, or the first if it has none.
  std::vector<StoredPart> parts_of(const std::string& name, const Sizes& sizes) const;

  /// Releases the tensor's mapped pages, so that they no longer count as this process's memory.
  void drop_pages(const StoredTensor& tensor) const;

  std::map<std::string, StoredTensor> tensors;

 private:
  const models::LanguageModelImpl& model_;
  std::list<SafetensorsFile> files_;
};

}  // namespace tessera::detail
