#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/plans/state_dict.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/io/safetensors.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {

using namespace detail;
namespace fs = std::filesystem;

namespace {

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

void write_folder(const LanguageModelImpl& model, const World& world, const ExportPlan& plan,
                  const std::function<at::Tensor(const std::string&)>& gather) {
  const at::NoGradGuard no_grad;
  const auto state = state_dict(model);
  std::optional<UnfinishedExport> unfinished;
  std::optional<SafetensorsWriter> writer;
  on_first_rank(world, "start an export", [&] {
    std::vector<SafetensorsWriter::Entry> entries;
    for (const auto& [name, tensor] : state) {
      entries.push_back(
          {name, tensor.scalar_type(), stored_sizes(model, name, tensor.sizes().vec())});
    }
    writer.emplace(unfinished.emplace(plan).weights(), entries);
  });
  // After a failed write, rank 0 still takes part in each gather, or the others would wait.
  std::string failure;
  for (const auto& [name, tensor] : state) {
    const auto whole = gather(name);
    if (writer && failure.empty()) {
      const bool transposes = is_transposed(model, name, whole.dim());
      failure = failure_of([&] { writer->write(transposes ? whole.t() : whole); });
    }
  }
  on_first_rank(world, "finish an export", [&] {
    if (failure.empty()) {
      failure = failure_of([&] {
        writer->sync();
        unfinished->publish();
      });
    }
    // Once the others have heard of a failure, this process may be ended at any time.
    unfinished.reset();
    TESSERA_CHECK(failure.empty(), "the model was not exported: {}", failure);
  });
}

ExportPlan plan_export(const LanguageModelImpl& model, const World& world, const fs::path& folder,
                       const fs::path& original) {
  ExportPlan plan{folder};
  on_first_rank(world, "plan an export", [&] {
    check_spares_source(folder, original);
    plan.companions = read_companions(model.config(), original);
  });
  return plan;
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
      model, world, plan_export(model, world, folder, original),
      [state = state_dict(model)](const std::string& name) { return full_tensor(state.at(name)); });
}

void export_model(PipelinedModel& pipelined, const fs::path& folder, const fs::path& original) {
  write_export(pipelined,
               plan_export(*pipelined.model, pipelined.pipeline.mesh().world(), folder, original));
}

}  // namespace tessera::models

void tessera::detail::write_export(models::PipelinedModel& pipelined, const ExportPlan& plan) {
  models::write_folder(*pipelined.model, pipelined.pipeline.mesh().world(), plan,
                       [&](const std::string& name) { return pipelined.pipeline.gather(name); });
}
