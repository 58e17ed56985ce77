#include "train_flags.h"

#include <tessera/dtensor/io/json.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::cli {
namespace {

constexpr int64_t kLargestCount = int64_t{1} << 40;
constexpr int64_t kLargestDegree = 1 << 16;
constexpr size_t kLargestConfig = 1 << 20;

CLI::Validator between(double least, double most, bool whole) {
  return {[=](std::string& text) -> std::string {
            double value = NAN;
            // CLI11 would skip a decimal comma, and read 0,001 as 1.
            if (text.find(',') == std::string::npos && CLI::detail::lexical_cast(text, value) &&
                value >= least && value <= most && (!whole || value == std::floor(value))) {
              // CLI11 would read a leading zero as octal.
              text = whole ? fmt::format("{:.0f}", value) : text;
              return "";
            }
            return fmt::format("must be a {}number of at least {}{}, not \"{}\"",
                               whole ? "whole " : "", least,
                               value > most ? fmt::format(" and at most {}", most) : "", text);
          },
          ""};
}

template <typename Value>
bool is_counts(const nlohmann::json& value) {
  if constexpr (std::is_integral_v<Value>) {
    return value.is_number_unsigned() && value <= kLargestDegree * kLargestDegree / 4;
  } else {
    return value.is_array() && !value.empty() &&
           std::ranges::all_of(value, is_counts<typename Value::value_type>);
  }
}

/// Adds the flags of one heading of --help.
struct Section {
  void count(const char* name, int64_t& value, int64_t least, const char* help,
             int64_t most = kLargestCount) const {
    add(command.add_option(name, value, help), "N")
        ->capture_default_str()
        ->transform(between(static_cast<double>(least), static_cast<double>(most), true));
  }
  void number(const char* name, double& value, const char* help, double least = 0) const {
    add(command.add_option(name, value, help), "X")
        ->capture_default_str()
        ->check(between(least, 1e9, false));
  }
  void path(const char* name, std::filesystem::path& value, const char* kind,
            const char* help) const {
    add(command.add_option_function<std::string>(
            name, [&value](const auto& text) { value = text; }, help),
        kind)
        ->default_str(value.string());
  }
  template <typename Lists>
  void json(const char* name, Lists& value, const char* example, const char* help) const {
    const auto set = [=, &value](const std::string& text) {
      const auto parsed = detail::parse_json(text, name);
      TESSERA_CHECK(is_counts<Lists>(parsed),
                    "{}: expected lists of whole numbers such as {}, not {}.", name, example, text);
      value = parsed.template get<Lists>();
    };
    add(command.add_option_function<std::string>(name, set,
                                                 fmt::format("{}, as {}", help, example)),
        "JSON");
  }

  void off(const char* name, bool& value, const char* help) const {
    command.add_flag_function(
               name, [&value](int64_t given) { value = given <= 0; }, help)
        ->group(heading);
  }
  template <typename Value, typename Target>
  void choice(const char* name, Target& value,
              const std::vector<std::pair<std::string, Value>>& choices, const char* help) const {
    std::vector<std::string> names;
    std::ranges::transform(choices, std::back_inserter(names),
                           [](const auto& entry) { return entry.first; });
    const auto set = [&value, choices, names](const std::string& text) {
      value = choices[std::ranges::find(names, text) - names.begin()].second;
    };
    add(command.add_option_function<std::string>(name, set, help), "")->check(CLI::IsMember(names));
  }
  CLI::Option* add(CLI::Option* option, const char* kind) const {
    return option->group(heading)->type_name(kind)->multi_option_policy(
        CLI::MultiOptionPolicy::TakeLast);
  }

  CLI::App& command;
  const char* heading;
};

}  // namespace

TrainFlags::TrainFlags(CLI::App& command) : command_(command) {
  const Section job{command, "Model and data"};
  job.path("--config", config_, "FILE", "These flags in TOML. The command line overrides it");
  job.path(
      "--model", train.model, "X",
      "A Hugging Face folder, a config.json for new weights, or a preset: tiny, small, medium, "
      "llama3-1b, llama3-8b, llama3-70b, llama3-405b");
  job.path("--data", train.data, "FILE",
           "Token ids in a 1-D .npy file, or text that is read as bytes");
  job.count("--steps", train.steps, 0, "The step to stop after");
  job.count("--batch", train.batch, 1, "Sequences a step, over all ranks");
  job.count("--seq", train.sequence_length, 1, "Tokens a sequence");
  job.off("--no-shuffle", train.shuffle, "Take sequences in file order");
  job.add(command.add_option("--seed", train.seed, "Of new weights, dropout and data order"), "N")
      ->capture_default_str()
      ->check(between(0, 0x1p64, false));

  const Section mesh{command, "Mesh"};
  mesh.count("--dp-replicate", train.dims.dp_replicate, 1, "Data-parallel replicas",
             kLargestDegree);
  mesh.count("--dp-shard", train.dims.dp_shard, 1,
             "Data-parallel ranks that shard the weights (FSDP)", kLargestDegree);
  mesh.count("--tp", train.dims.tp, 1, "Tensor-parallel ranks", kLargestDegree);
  mesh.count("--micro-batches", train.micro_batches, 1,
             "Parts of a batch, which are accumulated or pipelined");
  mesh.off("--no-sequence-parallel", train.plan.sequence_parallel,
           "Replicate activations between TP layers");
  mesh.off("--no-reshard-after-forward", train.plan.reshard_after_forward,
           "Keep FSDP's weights gathered until backward ends");
  command
      .add_flag("--offload", train.plan.offload,
                "Keep FSDP's shards and optimizer in the host's memory")
      ->group(mesh.heading);
  using Recompute = models::RecomputeMode;
  mesh.choice<Recompute>(
      "--recompute", train.plan.recompute,
      {{"none", Recompute::None}, {"gather", Recompute::Gather}, {"block", Recompute::Block}},
      "Keep only sequence shards, or only each block's input, for backward (default none)");

  const Section pipeline{command, "Pipeline"};
  auto& stages = train.stages;
  pipeline.count("--pp", stages.pp, 1, "Pipeline-parallel ranks", kLargestDegree);
  pipeline.choice<ScheduleKind>("--schedule", stages.schedule,
                                {{"gpipe", ScheduleKind::GPipe},
                                 {"1f1b", ScheduleKind::OneFOneB},
                                 {"interleaved", ScheduleKind::Interleaved}},
                                "Default 1f1b");
  pipeline.count("--virtual-stages", stages.virtual_stages, 1,
                 "Stages of each rank when interleaved", kLargestDegree);
  command
      .add_flag("--recompute-stage-output", stages.recompute_output,
                "Keep only a stage's input, and run the stage again for backward")
      ->group(pipeline.heading);
  pipeline.json("--hetero-configs", stages.tp, "[[2,1],[1]]",
                "The TP degree of each stage of each pipeline");
  pipeline.json("--layer-partitions", stages.blocks, "[[3,1],[4]]", "The blocks of each stage");
  pipeline.json("--pp-layouts", stages.ranks, "[[[0,1],[2]],[[3]]]", "The ranks of each stage");
  pipeline.json("--pipeline-batches", stages.batches, "[4,2]", "The sequences of each pipeline");
  pipeline.json("--pipeline-micro-batches", stages.micro_batches, "[4,1]",
                "The micro-batches of each pipeline");

  const Section optimizer{command, "Optimizer"};
  optimizer.choice<OptimizerKind>("--optimizer", train.optimizer,
                                  {{"adamw", OptimizerKind::AdamW},
                                   {"adam", OptimizerKind::Adam},
                                   {"sgd", OptimizerKind::Sgd},
                                   {"muon", OptimizerKind::Muon}},
                                  "Default adamw, with betas 0.9 and 0.95 and eps 1e-8");
  optimizer.number("--lr", train.learning_rate.peak, "The peak learning rate");
  optimizer.count("--warmup", train.learning_rate.warmup, 0, "Steps of linear warm-up");
  using Decay = LearningRateSchedule::Decay;
  optimizer.choice<Decay>(
      "--lr-schedule", train.learning_rate.decay,
      {{"constant", Decay::Constant}, {"cosine", Decay::Cosine}, {"linear", Decay::Linear}},
      "Decay from the end of warm-up to --steps (default constant)");
  optimizer.number("--weight-decay", train.weight_decay, "Of every parameter");
  optimizer.number("--clip", train.clip, "The largest gradient norm; 0 is off");
  optimizer.number("--qk-clip", train.qk_clip, "With muon, the largest attention logit; 0 is off");

  const Section machine{command, "Machine"};
  machine.choice<c10::ScalarType>(
      "--dtype", train.dtype, {{"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}},
      "The compute type; master weights stay fp32 (default fp32)");
  machine.choice<c10::DeviceType>("--device", world.device,
                                  {{"cpu", at::kCPU}, {"cuda", at::kCUDA}},
                                  "Default cuda if there is a GPU");
  machine.choice<BackendKind>("--backend", world.backend,
                              {{"auto", BackendKind::Auto},
                               {"shm", BackendKind::SharedMemory},
                               {"gloo", BackendKind::Gloo},
                               {"nccl", BackendKind::Nccl}},
                              "Default auto: nccl on GPUs, shm within a host, otherwise gloo");
  machine
      .add(command.add_option("--threads", world.threads,
                              "Of each rank (default cores / local ranks)"),
           "N")
      ->transform(between(1, 4096, true));
  machine.number("--timeout", timeout_seconds_, "Seconds that a collective may wait", 0.001);

  const Section output{command, "Output"};
  output.path("--checkpoint", train.checkpoint, "DIR",
              "Save there at the end, and resume from its newest checkpoint");
  output.count("--save-every", train.save_every, 0, "Also save after every N steps");
  output.count("--keep", train.keep, 0, "Checkpoints to keep; 0 keeps all");
  output.path("--export", train.export_folder, "DIR",
              "At the end, write a folder that transformers loads");
  output.path("--eval-data", train.eval_data, "FILE", "Held-out data, evaluated at the end");
  output.count("--eval-every", train.eval_every, 0, "Also evaluate after every N steps");
  output.count("--eval-batches", train.eval_batches, 1, "Batches of it to use, at most", 1 << 20);
  output.path("--metrics", train.metrics, "FILE", "Append a JSON line for each step");
  output.number("--peak-tflops", train.peak_tflops,
                "One device's peak, which adds mfu to the metrics");
  output.path("--tensorboard", train.tensorboard, "DIR", "Write an event file there");
  output.path("--trace", train.trace, "FILE", "Write a Chrome trace of all ranks");
  command.add_option("--trace-steps", train.trace_steps, "The steps to trace")
      ->group(output.heading)
      ->type_name("N")
      ->delimiter(',')
      ->capture_default_str();
}

void TrainFlags::finish() {
  if (!config_.empty()) {
    const detail::MappedFile file(config_);
    TESSERA_CHECK(file.bytes().size() <= kLargestConfig, "{}: a config may have {} bytes at most.",
                  config_.string(), kLargestConfig);
    std::string converted;
    std::string lines(detail::as_utf8(file.bytes(), converted, config_.string()));
    std::ranges::replace(lines, '\r', '\n');
    std::istringstream text(lines);
    std::set<std::string> seen;
    try {
      for (const auto& item : CLI::ConfigTOML().from_config(text)) {
        // These two mark where a table begins and ends. Tables only group keys.
        if (item.name == "++" || item.name == "--") {
          continue;
        }
        auto flag = "--" + item.name;
        std::ranges::replace(flag, '_', '-');
        auto* option = command_.get_option_no_throw(flag);
        TESSERA_CHECK(option != nullptr && flag != "--config" && flag != "--help",
                      "{}: unknown key \"{}\". The keys are the flags of `tessera train --help`.",
                      config_.string(), item.fullname());
        TESSERA_CHECK(seen.insert(flag).second, "{}: \"{}\" appears twice.", config_.string(),
                      item.name);
        if (option->empty()) {
          TESSERA_CHECK(item.inputs.size() == 1 || flag == "--trace-steps",
                        "{}: \"{}\" takes one value.", config_.string(), item.fullname());
          option->add_result(item.inputs)->run_callback();
        }
      }
    } catch (const CLI::Error& error) {
      detail::fail("{}: {}", config_.string(), error.what());
    }
  }
  if (const auto& batches = train.stages.batches;
      !batches.empty() && command_.count("--batch") == 0) {
    train.batch = std::reduce(batches.begin(), batches.end());
  }
  world.timeout = std::chrono::milliseconds(std::llround(1000 * timeout_seconds_));
}

}  // namespace tessera::cli
