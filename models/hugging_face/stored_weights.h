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
Sizes stored_sizes(const models::LanguageModelImpl& model, const std::string& name, Sizes sizes);

/// A folder's tensors under the model's own names.
class StoredWeights {
 public:
  StoredWeights(const models::LanguageModelImpl& model, const Path& folder);

  /// Releases the tensor's mapped pages, so that they no longer count as this process's memory.
  void drop_pages(const StoredTensor& tensor) const;

  std::map<std::string, StoredTensor> tensors;

 private:
  std::list<SafetensorsFile> files_;
};

}  // namespace tessera::detail
