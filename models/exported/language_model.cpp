#include <mutex>

#include <tessera/dtensor/parallel_mesh.h>
#include <tessera/fsdp/fully_shard.h>
#include <tessera/models/exported/formula.h>
#include <tessera/models/exported/interpreter.h>
#include <tessera/models/exported/language_model.h>
#include <tessera/models/family.h>
#include <tessera/plans/recompute.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

struct ExportedConfig {
  int64_t vocab_size = 1;
  int64_t width = 1;
  int64_t weights = 0;
  std::optional<int64_t> longest_sequence;
  /// The first list of blocks, whose Linears get adapters by default.
  std::string blocks_name;
  /// It is no key, so a run may resume from a file that has moved.
  Path file;
};

void exported_keys(ExportedConfig& config, models::ConfigKeys& keys) {
  keys("vocab_size", config.vocab_size);
  keys("width", config.width);
  keys("num_parameters", config.weights);
  keys("longest_sequence", config.longest_sequence);
}

/// All but the table of embeddings counts as one block.
models::ModelOutline exported_outline(const ExportedConfig& config) {
  const double table = static_cast<double>(config.vocab_size) * static_cast<double>(config.width);
  return {.vocab_size = config.vocab_size,
          .width = config.width,
          .blocks = 1,
          .blocks_name = config.blocks_name,
          .block_weights = std::max(static_cast<double>(config.weights) - table, 0.0),
          .has_tied_head = true,
          .longest_sequence = config.longest_sequence};
}

/// It is registered only when it is needed, since no config.json names it.
void register_exported_family() {
  static std::once_flag once;
  std::call_once(once, [] {
    models::register_family(models::ModelFamily<ExportedConfig>{
        .model_types = {"torch_export"},
        .architecture = "ExportedProgram",
        .keys = exported_keys,
        .outline = exported_outline,
        .build = [](const ExportedConfig& config) {
          return models::LanguageModel(std::shared_ptr<models::LanguageModelImpl>(
              std::make_shared<ExportedLanguageModel>(load_exported(config.file), config)));
        }});
  });
}

/// Tells logits from hidden states, by the tables in which the model looks up. Either a table or
/// the head may have a few more rows than there are tokens.
void check_fits_embedding(const pt2::Program& program, int64_t width, const Path& file) {
  std::vector<int64_t> tables;
  for (const auto& step : program.steps) {
    if (step.op && step.op->schema().name() == "aten::embedding") {
      const auto& table = step.arguments[0];
      if (table.form != pt2::StepArgument::Form::InSlot || table.slot >= program.tensors.size() ||
          program.tensors[table.slot].stored.sizes.empty()) {
        return;
      }
      tables.push_back(program.tensors[table.slot].stored.sizes[0]);
    }
  }
  const auto fits = [&](int64_t rows) { return std::abs(rows - width) <= rows / 8; };
  TESSERA_CHECK(tables.empty() || std::ranges::any_of(tables, fits),
                "{}: the model's first result has {} values for each token, but its embedding has "
                "{} rows. Export it with its head, and return the logits first.",
                file.string(), width, tables[0]);
}

void check_maps_tokens_to_logits(const pt2::Program& program, const Path& file) {
  const auto& inputs = program.inputs;
  const bool has_mask = inputs.size() == 2 && inputs[1].name == "attention_mask";
  TESSERA_CHECK((inputs.size() == 1 || has_mask) && inputs[0].sizes.size() == 2 &&
                    (inputs[0].dtype == at::kLong || inputs[0].dtype == at::kInt),
                "{}: the model must take token ids [batch, length], and at most an attention_mask "
                "after them. Train other models from C++, with load_exported.",
                file.string());
  const auto& logits = program.outputs[0];
  TESSERA_CHECK(logits.sizes.size() == 3 && logits.sizes[2].formula.empty() &&
                    logits.sizes[0].example == inputs[0].sizes[0].example &&
                    logits.sizes[1].example == inputs[0].sizes[1].example &&
                    logits.sizes[2].example > 0 && at::isFloatingType(logits.dtype),
                "{}: the model's first result must be logits [batch, length, vocabulary].",
                file.string());
  check_fits_embedding(program, logits.sizes[2].example, file);
  for (const auto& tensor : program.tensors) {
    TESSERA_CHECK(!tensor.requires_grad || tensor.stored.dtype == at::kFloat,
                  "{}: {} is {}, but training needs weights in fp32. Export model.float(), and use "
                  "--dtype for mixed precision.",
                  file.string(), tensor.names[0], c10::toString(tensor.stored.dtype));
  }
}

std::optional<int64_t> longest_of(const pt2::Program& program, const pt2::Extent& length) {
  const pt2::FormulaNames largest{.symbol = [&](const std::string& symbol) {
    const auto range = program.ranges.find(symbol);
    return range != program.ranges.end() && range->second.second < INT64_MAX
               ? std::optional(range->second.second)
               : std::nullopt;
  }};
  return length.formula.empty() ? length.example : pt2::evaluate_formula(length.formula, largest);
}

ExportedConfig config_of(const Path& file) {
  const pt2::Interpreter interpreter(file);
  const auto& program = interpreter.program;
  check_maps_tokens_to_logits(program, file);
  ExportedConfig config{.vocab_size = program.outputs[0].sizes[2].example,
                        .longest_sequence = longest_of(program, program.inputs[0].sizes[1]),
                        .file = file};
  for (const auto& tensor : program.tensors) {
    if (const auto& sizes = tensor.stored.sizes;
        tensor.kind == pt2::ProgramTensor::Kind::Parameter) {
      config.weights += product(sizes);
      config.width = sizes.size() == 2 && sizes[0] == config.vocab_size ? sizes[1] : config.width;
    }
  }
  const auto first_block = std::ranges::find_if(
      program.modules, [](const pt2::ModuleName& module) { return module.path.ends_with(".0"); });
  if (first_block != program.modules.end()) {
    config.blocks_name = first_block->path.substr(0, first_block->path.size() - 2);
  }
  return config;
}

}  // namespace

bool is_exported(const std::filesystem::path& source) {
  return source.extension() == ".pt2" && !is_directory(source);
}

bool is_exported(const models::ModelConfig& config) {
  return config.as<ExportedConfig>() != nullptr;
}

models::ModelConfig read_exported_config(const std::filesystem::path& file) {
  register_exported_family();
  // A run asks for its config several times, and a large graph takes a second to read.
  using Stamp = std::tuple<Path, std::filesystem::file_time_type, uintmax_t>;
  thread_local std::optional<std::pair<Stamp, ExportedConfig>> last;
  std::error_code absent;
  const Stamp stamp{absolute(file), last_write_time(file, absent), file_size(file, absent)};
  if (!last || last->first != stamp || last->second.file != file) {
    last.emplace(stamp, config_of(file));
  }
  return last->second;
}

ExportedLanguageModel::ExportedLanguageModel(ExportedModule exported, models::ModelConfig config)
    : LanguageModelImpl(exported->name(), std::move(config)), exported_(std::move(exported)) {
  for (const auto& child : exported_->named_children()) {
    register_module(child.key(), child.value());
    exit_modules_.push_back(child.key());
  }
  for (const auto& parameter : exported_->named_parameters(/*recurse=*/false)) {
    register_parameter(parameter.key(), *parameter, parameter->requires_grad());
    exit_modules_.push_back(parameter.key());
  }
  for (const auto& buffer : exported_->named_buffers(/*recurse=*/false)) {
    register_buffer(buffer.key(), *buffer);
  }
  entry_modules_ = exit_modules_;
}

void ExportedLanguageModel::train(bool on) {
  LanguageModelImpl::train(on);
  exported_->train(on);
}

at::Tensor ExportedLanguageModel::enter(const at::Tensor& tokens,
                                        const models::AttentionContext& context) {
  TESSERA_CHECK(!context.cache,
                "{} is an exported model, which has no cache of keys to generate with. Export its "
                "weights, and generate in Python.",
                name());
  TESSERA_CHECK(!context.mask.starts.defined() && context.positions.dim() == 1 &&
                    (!context.mask.padding.defined() || exported_->input_names().size() == 2),
                "{} was exported without an input for this mask, or for positions or documents.",
                name());
  return tokens;
}

at::Tensor ExportedLanguageModel::block(size_t /*index*/, const at::Tensor& tokens,
                                        const models::AttentionContext& /*context*/) {
  return tokens;
}

Tensors ExportedLanguageModel::inputs_for(const at::Tensor& tokens,
                                          const at::Tensor& padding) const {
  const auto& ports = exported_->interpreter().program.inputs;
  Tensors inputs{tokens.to(ports[0].dtype)};
  if (ports.size() == 2) {
    inputs.push_back((padding.defined() ? padding : at::ones_like(tokens)).to(ports[1].dtype));
  }
  return inputs;
}

at::Tensor ExportedLanguageModel::leave(const at::Tensor& tokens,
                                        const models::AttentionContext& context) {
  return exported_->forward(inputs_for(tokens, context.mask.padding));
}

void ExportedLanguageModel::check_takes(int64_t rows, int64_t length) const {
  pt2::check_inputs(exported_->interpreter().program,
                    inputs_for(at::zeros({rows, length}, at::kLong), {}));
}

void ExportedLanguageModel::check_can_evaluate() const {
  const auto& program = exported_->interpreter().program;
  pt2::check_can_evaluate(program, program.evaluation_obstacle);
}

void ExportedLanguageModel::try_out(const std::function<void()>& passes) {
  const at::NoGradGuard no_grad;
  const bool was_training = is_training();
  const bool trains = !exported_->interpreter().program.evaluation_obstacle.empty();
  std::vector<std::pair<at::Tensor, at::Tensor>> kept;
  for (const auto& buffer : trains ? buffers() : Tensors()) {
    kept.emplace_back(buffer, buffer.clone());
  }
  const RandomStream stream("trial");
  train(trains);
  passes();
  train(was_training);
  for (const auto& [buffer, values] : kept) {
    buffer.copy_(values);
  }
}

void ExportedLanguageModel::check_is_causal(int64_t length) {
  // Experts and the like may round a token's sums differently when other tokens change.
  constexpr double kRounding = 1e-4;
  constexpr int64_t kShortLength = 8;
  const auto example = exported_->example_inputs()[0];
  const int64_t rows = example.size(0);
  for (const int64_t shorter : {example.size(1), kShortLength}) {
    if (failure_of([&] { check_takes(rows, shorter); }).empty()) {
      length = std::min(length, shorter);
    }
  }
  const int64_t kept = length / 2;
  const auto early_logits = [&](int64_t change) {
    const auto places = at::arange(length, example.options().dtype(at::kLong));
    const auto tokens = (places + 3 + places.ge(kept) * change) % vocab_size();
    at::Tensor logits;
    try_out([&] { logits = exported_->forward(inputs_for(tokens.repeat({rows, 1}), {})); });
    return logits.narrow(1, 0, kept);
  };
  if (kept == 0 || !failure_of([&] { check_takes(rows, length); }).empty()) {
    return;
  }
  const auto before = early_logits(0);
  const auto change = (early_logits(1) - before).abs().max().item<double>();
  TESSERA_CHECK(
      !(change > kRounding * before.abs().max().item<double>()),
      "{} is not causal: its logits depend on later tokens, so it would learn to copy the "
      "token that it should predict. Train such a model from C++, with load_exported.",
      name());
}

void ExportedLanguageModel::parallelize(const DeviceMesh& mesh,
                                        const models::PlanOptions& options) {
  using models::RecomputeMode;
  const auto blocks = exported_->blocks();
  TESSERA_CHECK(options.recompute != RecomputeMode::Gather,
                "{} is an exported model, which can recompute only by block.", name());
  TESSERA_CHECK(options.recompute == RecomputeMode::None || !blocks.empty(),
                "{} has no list of blocks to recompute.", name());
  const ParallelMesh roles(mesh);
  TESSERA_CHECK(
      roles.sequence().size() == 1,
      "{} is an exported model, whose sequences cannot be split with cp. Use tp or dp_shard.",
      name());
  if (const auto tp = roles.tensor(); tp.size() > 1) {
    const auto examples = exported_->example_inputs();
    const auto plan =
        infer_plan(*this, [&] { exported_->outputs(examples); }, tp, {options.sequence_parallel});
    parallelize_module(*this, tp, plan);
  }
  for (const auto& block : blocks) {
    if (options.recompute == RecomputeMode::Block) {
      parallelize_module(*block, roles.tensor(), {{"", Recompute()}});
    }
  }
  if (!roles.shards_weights() && !options.offload) {
    replicate(*this, roles.weights());
    return;
  }
  const FullyShardOptions sharding{.reshard_after_forward = options.reshard_after_forward,
                                   .offload = options.offload};
  for (const auto& block : blocks) {
    fully_shard(*block, roles.weights(), sharding);
  }
  fully_shard(*this, roles.weights(), sharding);
}

}  // namespace tessera::detail
