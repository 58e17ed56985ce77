#include <tessera/dtensor/extension.h>
#include <tessera/models/family.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/models/hugging_face/stored_weights.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {

using models::LanguageModelImpl;

StateDict base_state(const LanguageModelImpl& model) {
  auto state = state_dict(model);
  for (const auto& adapter : adapters_of(model)) {
    state.erase(adapter.name + ".lora_A.weight");
    state.erase(adapter.name + ".lora_B.weight");
  }
  return state;
}

bool is_stored_transposed(const LanguageModelImpl& model, const std::string& name, size_t ndim) {
  return KnownFamily::of(model.config()).names.are_blocks_transposed && ndim == 2 &&
         name.starts_with(model.config().outline().blocks_name + ".");
}

Sizes stored_sizes(const LanguageModelImpl& model, const std::string& name, Sizes sizes) {
  if (is_stored_transposed(model, name, sizes.size())) {
    std::ranges::reverse(sizes);
  }
  return sizes;
}

StoredWeights::StoredWeights(const LanguageModelImpl& model, const Path& folder) {
  constexpr const char* kHead = "lm_head.weight";
  const auto& names = KnownFamily::of(model.config()).names;
  for (const auto& path : weight_files(folder)) {
    for (const auto& [name, tensor] : files_.emplace_back(path).tensors) {
      const bool is_full = name.starts_with("lm_head.") || name.starts_with(names.prefix);
      const auto own = is_full ? name : names.prefix + name;
      if (std::ranges::none_of(names.derived,
                               [&](const auto& end) { return own.ends_with(end); })) {
        TESSERA_CHECK(at::isFloatingType(tensor.dtype),
                      "{}: {} is of type {}, but weights must be floating.", path.string(), name,
                      c10::toString(tensor.dtype));
        TESSERA_CHECK(tensors.emplace(own, tensor).second, "{}: {} is stored twice.", path.string(),
                      name);
      }
    }
  }
  // A tied weight may be stored under either name, or both.
  if (!model.named_parameters().contains(kHead) && tensors.contains(kHead)) {
    const auto head = tensors.extract(kHead).mapped();
    TESSERA_CHECK(tensors.try_emplace(names.embedding, head).first->second.bytes == head.bytes,
                  "{}: {} differs from {}, so tie_word_embeddings must be false.", folder.string(),
                  kHead, names.embedding);
    drop_pages(head);
    drop_pages(tensors.at(names.embedding));
  }
}

void StoredWeights::drop_pages(const StoredTensor& tensor) const {
  for (const auto& stored : files_) {
    stored.file.drop_pages(tensor.bytes);
  }
}

}  // namespace tessera::detail

void tessera::models::load_weights(LanguageModelImpl& model, const std::filesystem::path& folder) {
  using namespace detail;
  const StoredWeights weights(model, folder);
  const auto state = base_state(model);
  Shapes expected;
  Shapes found;
  for (const auto& [name, tensor] : state) {
    expected[name] = stored_sizes(model, name, tensor.sizes().vec());
  }
  for (const auto& [name, tensor] : weights.tensors) {
    found[name] = tensor.sizes;
  }
  check_shapes(expected, found, folder.string());
  for (const auto& [name, tensor] : state) {
    overwrite(tensor, [&](const Region& region) {
      const auto& stored = weights.tensors.at(name);
      return is_stored_transposed(model, name, region.size())
                 ? stored.read({region[1], region[0]}).t()
                 : stored.read(region);
    });
    weights.drop_pages(weights.tensors.at(name));
  }
}
