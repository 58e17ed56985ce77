#include <tessera/dtensor/extension.h>
#include <tessera/models/family.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/models/hugging_face/stored_weights.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {

using models::LanguageModelImpl;

namespace {

/// A tensor for each layer of each expert, if `name` is a stack that the family stores so.
std::vector<StoredPart> parts_by_expert(const models::StoredNames& names, const std::string& name,
                                        const Sizes& sizes) {
  const bool is_down = name.ends_with(".experts.down_proj");
  if (names.expert_layers.empty() || !(is_down || name.ends_with(".experts.gate_up_proj"))) {
    return {};
  }
  const auto layers = std::span(names.expert_layers).subspan(is_down ? 2 : 0, is_down ? 1 : 2);
  const int64_t rows = sizes[1] / std::ssize(layers);
  std::vector<StoredPart> parts;
  for (int64_t expert = 0; expert < sizes[0]; ++expert) {
    for (int64_t first = 0; const auto& layer : layers) {
      parts.push_back(
          {fmt::format("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, layer),
           {rows, sizes[2]},
           expert,
           {first, first + rows}});
      first += rows;
    }
  }
  return parts;
}

/// The `region` of a stack, from the tensors of those experts that it has a part of.
at::Tensor read_stack(const StoredWeights& weights, const std::vector<StoredPart>& parts,
                      const Region& region, at::ScalarType dtype) {
  auto values = at::empty(sizes_of(region), dtype);
  for (const auto& part : parts) {
    const int64_t place = count(region[0], part.expert.value());
    auto rows = intersect(region[1], {part.rows});
    if (count(region[0], part.expert.value() + 1) == place || rows.empty()) {
      continue;
    }
    const auto& stored = weights.tensors.at(part.name);
    values[place]
        .narrow(0, count(region[1], part.rows.begin), count(rows))
        .copy_(stored.read(locate({rows, region[2]}, {{part.rows}, {{0, part.sizes[1]}}})));
    weights.drop_pages(stored);
  }
  return values;
}

}  // namespace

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

std::vector<std::vector<StoredPart>> stored_forms(const LanguageModelImpl& model,
                                                  const std::string& name, const Sizes& sizes) {
  const auto& names = KnownFamily::of(model.config()).names;
  auto spelled = name;
  for (const auto& [own, stored] : names.renamed) {
    if (const size_t place = spelled.find(own); place != std::string::npos) {
      spelled.replace(place, own.size(), stored);
    }
  }
  const auto stored_sizes =
      is_stored_transposed(model, name, sizes.size()) ? Sizes{sizes[1], sizes[0]} : sizes;
  std::vector<std::vector<StoredPart>> forms;
  for (const auto& spelling : {spelled, name}) {
    if (auto parts = parts_by_expert(names, spelling, sizes); !parts.empty()) {
      forms.push_back(std::move(parts));
    }
    forms.push_back({{spelling, stored_sizes}});
  }
  return forms;
}

std::vector<StoredPart> StoredWeights::parts_of(const std::string& name, const Sizes& sizes) const {
  const auto forms = stored_forms(model_, name, sizes);
  const auto used = std::ranges::find_if(
      forms, [&](const auto& parts) { return tensors.contains(parts[0].name); });
  return used != forms.end() ? *used : forms[0];
}

StoredWeights::StoredWeights(const LanguageModelImpl& model, const Path& folder) : model_(model) {
  constexpr const char* kHead = "lm_head.weight";
  const auto& names = KnownFamily::of(model.config()).names;
  const auto spare = models::block_name(model.config(), models::block_count(model.config())) + ".";
  for (const auto& path : weight_files(folder)) {
    for (const auto& [name, tensor] : files_.emplace_back(path).tensors) {
      const bool is_full = name.starts_with("lm_head.") || name.starts_with(names.prefix);
      const auto own = is_full ? name : names.prefix + name;
      if (!(names.may_have_spare_block && own.starts_with(spare)) &&
          std::ranges::none_of(names.derived,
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
    for (const auto& part : weights.parts_of(name, tensor.sizes().vec())) {
      expected[part.name] = part.sizes;
    }
  }
  for (const auto& [name, tensor] : weights.tensors) {
    found[name] = tensor.sizes;
  }
  check_shapes(expected, found, folder.string());
  for (const auto& [name, tensor] : state) {
    const auto parts = weights.parts_of(name, tensor.sizes().vec());
    const auto& stored = weights.tensors.at(parts[0].name);
    overwrite(tensor, [&](const Region& region) {
      if (parts[0].expert) {
        return read_stack(weights, parts, region, tensor.scalar_type());
      }
      return is_stored_transposed(model, name, region.size())
                 ? stored.read({region[1], region[0]}).t()
                 : stored.read(region);
    });
    weights.drop_pages(stored);
  }
}
