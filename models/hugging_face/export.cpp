#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/models/exported/language_model.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/models/hugging_face/peft.h>
#include <tessera/models/hugging_face/stored_weights.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {

using namespace detail;
namespace fs = std::filesystem;

namespace {

/// The whole tensor of this name, on rank 0 at least. Every rank must call it.
using Gather = std::function<at::Tensor(const std::string& name)>;

struct ExportedTensor {
  SafetensorsWriter::Entry entry;
  /// Every rank must call it. The values are defined on rank 0 at least.
  std::function<at::Tensor()> values;
};

using ExportedFile = std::vector<ExportedTensor>;

at::ScalarType exported_dtype(const at::Tensor& tensor, const ExportOptions& options) {
  const auto own = tensor.scalar_type();
  return tensor.is_floating_point() ? options.dtype.value_or(at::promote_types(own, at::kFloat))
                                    : own;
}

/// Python's `state_dict` has a tied tensor under each of its names, and lacks some buffers.
ExportedFile as_state_dict(const ExportedFile& tensors, const ExportedModuleImpl& exported) {
  ExportedFile renamed;
  for (const auto& [key, name] : exported.state_dict_keys()) {
    const auto has_name = [&](const ExportedTensor& tensor) { return tensor.entry.name == name; };
    renamed.push_back(*std::ranges::find_if(tensors, has_name));
    renamed.back().entry.name = key;
  }
  return renamed;
}

ExportedFile merged_tensors(const LanguageModelImpl& model, const Gather& gather,
                            const ExportOptions& options) {
  std::map<std::string, Adapter> adapters;
  for (const auto& adapter : adapters_of(model)) {
    adapters[adapter.name + ".weight"] = adapter;
  }
  const auto buffers = model.named_buffers();
  ExportedFile tensors;
  for (const auto& [name, tensor] : base_state(model)) {
    const auto adapter = adapters.contains(name) ? std::optional(adapters.at(name)) : std::nullopt;
    const auto values = [&, name, adapter] {
      auto whole = gather(name);
      if (adapter) {
        const auto down = gather(adapter->name + ".lora_A.weight");
        const auto up = gather(adapter->name + ".lora_B.weight");
        whole = whole.defined() ? whole + adapter->update(down, up) : whole;
      }
      return whole.defined() && is_stored_transposed(model, name, whole.dim()) ? whole.t() : whole;
    };
    // A buffer, such as the bias of a router's choice, is no weight, and keeps its precision.
    const auto dtype = exported_dtype(tensor, buffers.contains(name) ? ExportOptions() : options);
    const auto parts = stored_forms(model, name, tensor.sizes().vec())[0];
    // A stack is gathered once, for its first part, and dropped after its last.
    const auto whole = std::make_shared<at::Tensor>();
    for (const auto& part : parts) {
      tensors.push_back({{part.name, dtype, part.sizes},
                         [=, is_first = &part == &parts.front(), is_last = &part == &parts.back()] {
                           const auto all = is_first ? values() : *whole;
                           *whole = is_last ? at::Tensor() : all;
                           return all.defined() && part.expert
                                      ? all[*part.expert].slice(0, part.rows.begin, part.rows.end)
                                      : all;
                         }});
    }
  }
  const auto* from_python = dynamic_cast<const ExportedLanguageModel*>(&model);
  return from_python != nullptr ? as_state_dict(tensors, from_python->exported()) : tensors;
}

ExportedFile adapter_tensors(const LanguageModelImpl& model, const Gather& gather) {
  ExportedFile tensors;
  for (const auto& adapter : adapters_of(model)) {
    for (const auto& [part, tensor] :
         {std::pair(".lora_A.weight", adapter.a), std::pair(".lora_B.weight", adapter.b)}) {
      const auto name = adapter.name + part;
      tensors.push_back({{kAdapterPrefix + name, tensor.scalar_type(), tensor.sizes().vec()},
                         [&gather, name] { return gather(name); }});
    }
  }
  return tensors;
}

int64_t bytes_in(const ExportedTensor& tensor) {
  return product(tensor.entry.sizes) * static_cast<int64_t>(c10::elementSize(tensor.entry.dtype));
}

/// Splits the tensors into files, by file name. Only a file of one tensor exceeds `largest` bytes.
std::map<std::string, ExportedFile> split_into_files(const ExportedFile& tensors, int64_t largest) {
  std::vector<ExportedFile> files;
  int64_t bytes = 0;
  for (const auto& tensor : tensors) {
    if (bytes += bytes_in(tensor); files.empty() || bytes > largest) {
      files.emplace_back();
      bytes = bytes_in(tensor);
    }
    files.back().push_back(tensor);
  }
  std::map<std::string, ExportedFile> named;
  for (const auto& file : files) {
    const auto numbered =
        fmt::format("model-{:05}-of-{:05}.safetensors", named.size() + 1, files.size());
    named[files.size() == 1 ? kWeightsFile : numbered] = file;
  }
  return named;
}

std::string index_json(const std::map<std::string, ExportedFile>& files) {
  nlohmann::json index;
  int64_t bytes = 0;
  for (const auto& [name, tensors] : files) {
    for (const auto& tensor : tensors) {
      index["weight_map"][tensor.entry.name] = name;
      bytes += bytes_in(tensor);
    }
  }
  index["metadata"]["total_size"] = bytes;
  return index.dump(2) + "\n";
}

at::Tensor converted(const at::Tensor& whole, const SafetensorsWriter::Entry& entry) {
  auto stored = whole.to(entry.dtype);
  TESSERA_CHECK(stored.is_same(whole) || stored.isinf().equal(whole.isinf()),
                "{} has values that are too large for {}.", entry.name, c10::toString(entry.dtype));
  return stored;
}

void write_folder(const LanguageModelImpl& model, const World& world, const ExportTarget& target,
                  const ExportOptions& options, const Gather& gather) {
  const at::NoGradGuard no_grad;
  const auto files =
      target.is_adapter
          ? std::map<std::string, ExportedFile>{{kAdapterFile, adapter_tensors(model, gather)}}
          : split_into_files(merged_tensors(model, gather, options), options.largest_file);
  std::optional<UnfinishedExport> unfinished;
  on_first_rank(world, "start an export", [&] { unfinished.emplace(target); });
  // After a failed write, rank 0 still takes part in each gather, or the others would wait.
  std::string failure;
  const auto attempt = [&](const std::function<void(UnfinishedExport&)>& write) {
    if (unfinished && failure.empty()) {
      failure = failure_of([&] { write(*unfinished); });
    }
  };
  for (const auto& [name, tensors] : files) {
    std::vector<SafetensorsWriter::Entry> entries;
    std::ranges::transform(tensors, std::back_inserter(entries), &ExportedTensor::entry);
    std::optional<SafetensorsWriter> writer;
    attempt([&](UnfinishedExport& folder) { writer.emplace(folder.add_weights(name), entries); });
    for (const auto& tensor : tensors) {
      const auto whole = tensor.values();
      attempt([&](UnfinishedExport& /*folder*/) {
        writer.value().write(converted(whole, tensor.entry));
      });
    }
    attempt([&](UnfinishedExport& /*folder*/) { writer.value().sync(); });
  }
  on_first_rank(world, "finish an export", [&] {
    attempt([&](UnfinishedExport& folder) {
      folder.publish(files.size() > 1 ? index_json(files) : "");
    });
    // Clean up first: once the other ranks hear of a failure, this process may be ended at any
    // time.
    unfinished.reset();
    TESSERA_CHECK(failure.empty(), "the model was not exported: {}", failure);
  });
}

ExportTarget model_export(const LanguageModelImpl& model, const World& world,
                          const fs::path& folder, const fs::path& original) {
  ExportTarget target{folder};
  on_first_rank(world, "prepare an export", [&] {
    check_spares_source(folder, original);
    target.companions = read_companions(model.config(), original);
  });
  return target;
}

ExportTarget adapter_export(const LanguageModelImpl& model, const World& world,
                            const fs::path& folder, const fs::path& original) {
  on_first_rank(world, "prepare an export", [&] { check_spares_source(folder, original); });
  return {.folder = folder,
          .companions = {{kAdapterConfigFile, adapter_config_json(model, original)}},
          .is_adapter = true};
}

Gather gather_from(const LanguageModelImpl& model) {
  return
      [state = state_dict(model)](const std::string& name) { return full_tensor(state.at(name)); };
}

}  // namespace

void export_model(const LanguageModelImpl& model, const World& world, const fs::path& folder,
                  const fs::path& original, const ExportOptions& options) {
  write_folder(model, world, model_export(model, world, folder, original), options,
               gather_from(model));
}

void export_model(PipelinedModel& pipelined, const fs::path& folder, const fs::path& original,
                  const ExportOptions& options) {
  const auto& world = pipelined.pipeline.mesh().world();
  write_export(pipelined, model_export(*pipelined.model, world, folder, original), options);
}

void export_adapter(const LanguageModelImpl& model, const World& world, const fs::path& folder,
                    const fs::path& original) {
  write_folder(model, world, adapter_export(model, world, folder, original), {},
               gather_from(model));
}

void export_adapter(PipelinedModel& pipelined, const fs::path& folder, const fs::path& original) {
  const auto& world = pipelined.pipeline.mesh().world();
  write_export(pipelined, adapter_export(*pipelined.model, world, folder, original), {});
}

}  // namespace tessera::models

void tessera::detail::write_export(models::PipelinedModel& pipelined, const ExportTarget& target,
                                   const models::ExportOptions& options) {
  models::write_folder(*pipelined.model, pipelined.pipeline.mesh().world(), target, options,
                       [&](const std::string& name) { return pipelined.pipeline.gather(name); });
}
