#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/io/json.h>
#include <tessera/dtensor/io/safetensors.h>
#include <tessera/dtensor/io/shards.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/models/hugging_face.h>
#include <tessera/plans/state_dict.h>

namespace tessera::models {

using namespace detail;
namespace fs = std::filesystem;

namespace {

const char* const kWeights = "model.safetensors";
const char* const kIndex = "model.safetensors.index.json";
const char* const kHead = "lm_head.weight";

bool is_gpt2(const LanguageModelImpl& model) {
  return std::holds_alternative<Gpt2Config>(model.config());
}

/// Hugging Face stores GPT-2's layers as Conv1D, [inputs, outputs].
bool is_transposed(const LanguageModelImpl& model, const std::string& name, size_t ndim) {
  return is_gpt2(model) && ndim == 2 && name.starts_with("transformer.h.");
}

Sizes stored_sizes(const LanguageModelImpl& model, const std::string& name, Sizes sizes) {
  if (is_transposed(model, name, sizes.size())) {
    std::ranges::reverse(sizes);
  }
  return sizes;
}

/// Tables and masks that older files hold, and that we compute.
bool is_derived(const std::string& name) {
  return name.ends_with(".rotary_emb.inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

std::vector<fs::path> weight_files(const fs::path& folder) {
  if (exists(folder / kWeights)) {
    return {folder / kWeights};
  }
  TESSERA_CHECK(exists(folder / kIndex), "{} has neither {} nor {}. {}", folder.string(), kWeights,
                kIndex,
                exists(folder / "pytorch_model.bin")
                    ? "Pickled weights are not read: save the model again with `transformers`."
                    : "For new weights, name its config.json instead.");
  const auto index = read_json(folder / kIndex);
  const auto where = (folder / kIndex).string();
  TESSERA_CHECK(index.contains("weight_map") && index["weight_map"].is_object(),
                "{} has no \"weight_map\".", where);
  std::set<fs::path> files;
  for (const auto& [name, file] : index["weight_map"].items()) {
    const fs::path path = file.is_string() ? file.get<std::string>() : "";
    TESSERA_CHECK(!path.empty() && path.is_relative() && std::ranges::count(path, "..") == 0,
                  "{}: the file of {} must be inside the folder, but is {}.", where, name,
                  file.dump());
    files.insert(folder / path);
  }
  return {files.begin(), files.end()};
}

/// A folder's tensors under the model's own names.
class Weights {
 public:
  Weights(const LanguageModelImpl& model, const fs::path& folder) {
    const std::string prefix = is_gpt2(model) ? "transformer." : "model.";
    for (const auto& path : weight_files(folder)) {
      for (const auto& [name, tensor] : files_.emplace_back(path).tensors) {
        const auto own = name == kHead || name.starts_with(prefix) ? name : prefix + name;
        if (!is_derived(own)) {
          TESSERA_CHECK(at::isFloatingType(tensor.dtype),
                        "{}: {} is of type {}, but weights must be floating.", path.string(), name,
                        c10::toString(tensor.dtype));
          TESSERA_CHECK(tensors.emplace(own, tensor).second, "{}: {} is stored twice.",
                        path.string(), name);
        }
      }
    }
    // A tied weight may be stored under either name, or both.
    if (!model.named_parameters().contains(kHead) && tensors.contains(kHead)) {
      const auto head = tensors.extract(kHead).mapped();
      const auto table = prefix + (is_gpt2(model) ? "wte.weight" : "embed_tokens.weight");
      TESSERA_CHECK(tensors.try_emplace(table, head).first->second.bytes == head.bytes,
                    "{}: {} differs from {}, so tie_word_embeddings must be false.",
                    folder.string(), kHead, table);
      drop_pages(head);
      drop_pages(tensors.at(table));
    }
  }

  void drop_pages(const StoredTensor& tensor) const {
    for (const auto& stored : files_) {
      stored.file.drop_pages(tensor.bytes);
    }
  }

  std::map<std::string, StoredTensor> tensors;

 private:
  std::list<SafetensorsFile> files_;
};

/// The tokenizer's files, and the code of a model that `transformers` itself lacks.
bool is_carried_over(const std::string& name) {
  constexpr std::array kStarts{"tokenizer",           "vocab.",        "merges.",
                               "special_tokens_map.", "added_tokens.", "chat_template.",
                               "generation_config."};
  constexpr std::array kEnds{".py", ".model", ".spm", ".tiktoken", ".codes", ".jinja"};
  return std::ranges::any_of(kStarts, [&](const char* start) { return name.starts_with(start); }) ||
         std::ranges::any_of(kEnds, [&](const char* end) { return name.ends_with(end); });
}

/// Files appear under their names only when they are whole.
fs::path unfinished(const fs::path& path) {
  return fs::path(path) += ".partial";
}

void replace_file(const fs::path& path, std::string_view bytes) {
  write_synced(unfinished(path), bytes);
  rename(unfinished(path), path);
}

void carry_over(const fs::path& original, const fs::path& folder) {
  if (!is_directory(original)) {
    return;
  }
  make_folder(folder);
  for (const auto& entry : fs::directory_iterator(original)) {
    if (entry.is_regular_file() && is_carried_over(entry.path().filename()) &&
        !equivalent(original, folder)) {
      replace_file(folder / entry.path().filename(), MappedFile(entry).bytes());
    }
  }
}

void write_folder(const LanguageModelImpl& model, const World& world, const fs::path& folder,
                  const fs::path& original,
                  const std::function<at::Tensor(const std::string&)>& gather) {
  const at::NoGradGuard no_grad;
  const auto state = state_dict(model);
  std::optional<SafetensorsWriter> writer;
  if (world.rank() == 0) {
    std::vector<SafetensorsWriter::Entry> entries;
    for (const auto& [name, tensor] : state) {
      entries.push_back(
          {name, tensor.scalar_type(), stored_sizes(model, name, tensor.sizes().vec())});
    }
    make_folder(folder);
    writer.emplace(unfinished(folder / kWeights), entries);
  }
  for (const auto& [name, tensor] : state) {
    const auto whole = gather(name);
    if (writer) {
      writer->write(is_transposed(model, name, whole.dim()) ? whole.t() : whole);
    }
  }
  if (writer) {
    writer->sync();
    rename(unfinished(folder / kWeights), folder / kWeights);
    replace_file(folder / "config.json", config_json(model.config(), original));
    if (!original.empty()) {
      carry_over(original, folder);
      carry_over(original / "additional_chat_templates", folder / "additional_chat_templates");
    }
    sync_folder(folder);
  }
  world.barrier();
}

}  // namespace

void load_weights(LanguageModelImpl& model, const fs::path& folder) {
  const Weights weights(model, folder);
  const auto state = state_dict(model);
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
      return is_transposed(model, name, region.size()) ? stored.read({region[1], region[0]}).t()
                                                       : stored.read(region);
    });
    weights.drop_pages(weights.tensors.at(name));
  }
}

void export_model(const LanguageModelImpl& model, const World& world, const fs::path& folder,
                  const fs::path& original) {
  write_folder(
      model, world, folder, original,
      [state = state_dict(model)](const std::string& name) { return full_tensor(state.at(name)); });
}

void export_model(PipelinedModel& pipelined, const fs::path& folder, const fs::path& original) {
  write_folder(*pipelined.model, pipelined.pipeline.mesh().world(), folder, original,
               [&](const std::string& name) { return pipelined.pipeline.gather(name); });
}

}  // namespace tessera::models
