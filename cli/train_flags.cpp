#include "train_flags.h"

#include <pwd.h>
#include <unistd.h>

#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/resumption.h>

#include "config_file.h"

namespace tessera::cli {
namespace {

constexpr int64_t kLargestCount = int64_t{1} << 40;
constexpr int64_t kLargestDegree = 1 << 16;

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

/// Throws for a $NAME or ${NAME} that no shell has expanded, unless a file really has that name.
void check_has_no_variable(const std::string& text, const char* flag) {
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at + 1)) {
    const auto next = static_cast<unsigned char>(text[at + 1]);
    TESSERA_CHECK((std::isalpha(next) == 0 && next != '_' && next != '{') ||
                      std::filesystem::exists(text.substr(0, text.find('/', at))),
                  "{}: the variable in {} is not expanded. Write the path out, or start it with ~.",
                  flag, text);
  }
}

/// Expands a leading ~ or ~user, which no shell does in a config or after an equals sign.
std::filesystem::path to_path(const std::string& text, const char* flag) {
  // Most often a variable of the shell was not set.
  TESSERA_CHECK(!text.empty(), "{}: the path is empty.", flag);
  TESSERA_CHECK(text.find('\0') == std::string::npos, "{}: the path has a zero byte.", flag);
  // CLI11 takes the next word for the path, even if it is a flag.
  TESSERA_CHECK(!text.starts_with('-'),
                "{0} needs a path, but is followed by {1}. For a file of that name, write ./{1}",
                flag, text);
  check_has_no_variable(text, flag);
  if (!text.starts_with('~')) {
    return text;
  }
  const size_t end = std::min(text.find('/'), text.size());
  const auto user = text.substr(1, end - 1);
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  const char* home = user.empty() ? std::getenv("HOME") : nullptr;
  if (home == nullptr || *home == '\0') {
    home = account != nullptr ? account->pw_dir : nullptr;
  }
  return home != nullptr ? home + text.substr(end) : text;
}

/// A config's value as words of the command line. Throws unless it has the flag's type.
std::vector<std::string> as_words(const ConfigEntry& entry, FlagKind kind) {
  const auto& value = entry.value;
  const auto expect = [&](bool holds, const char* type) {
    TESSERA_CHECK(holds, "\"{}\" must be {}, not {:.60}.", entry.key, type, value.dump());
  };
  if (kind == FlagKind::Lists) {
    expect(value.is_array() || value.is_string(), "an array");
    return {value.is_array() ? value.dump() : value.get<std::string>()};
  }
  const bool takes_many = kind == FlagKind::Texts || kind == FlagKind::Numbers;
  expect(!value.is_array() || (takes_many && !value.empty()),
         takes_many ? "one value or more" : "one value");
  std::vector<std::string> words;
  for (const auto& element : value.is_array() ? value : nlohmann::json::array({value})) {
    if (kind == FlagKind::Switch) {
      expect(element.is_boolean(), "true or false");
    } else if (kind == FlagKind::Number || kind == FlagKind::Numbers) {
      // The flag checks one in quotes, which is how TOML can hold a seed of 64 bits.
      expect(element.is_number() || element.is_string(), "a number");
    } else {
      expect(element.is_string(), "a string");
    }
    words.push_back(element.is_string()         ? element.get<std::string>()
                    : element.is_number_float() ? fmt::to_string(element.get<double>())
                                                : element.dump());
  }
  return words;
}

/// Adds the flags of one heading of --help.
struct Section {
  void count(const char* name, int64_t& value, int64_t least, const char* help,
             int64_t most = kLargestCount) const {
    add(command.add_option(name, value, help), "N", FlagKind::Number)
        ->capture_default_str()
        ->transform(between(static_cast<double>(least), static_cast<double>(most), true));
  }
  void number(const char* name, double& value, const char* help, double least = 0) const {
    add(command.add_option(name, value, help), "X", FlagKind::Number)
        ->capture_default_str()
        ->check(between(least, 1e9, false));
  }
  void path(const char* name, std::filesystem::path& value, const char* kind,
            const char* help) const {
    add(command.add_option_function<std::string>(
            name, [=, &value](const auto& text) { value = to_path(text, name); }, help),
        kind, FlagKind::Text)
        ->default_str(value.string());
  }
  void files(const char* name, DataFiles& value, const char* help) const {
    const auto set = [=, &value](const std::vector<std::string>& texts) {
      for (const auto& text : texts) {
        value.push_back(to_path(text, name));
      }
    };
    add(command.add_option_function<std::vector<std::string>>(name, set, help), "FILE",
        FlagKind::Texts);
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
        "JSON", FlagKind::Lists);
  }

  /// Giving the flag makes `value` the opposite of its default.
  void toggle(const char* name, bool& value, const char* help) const {
    kinds[name] = FlagKind::Switch;
    command
        .add_flag_function(
            name, [&value, usual = value](int64_t given) { value = usual != (given > 0); }, help)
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
    add(command.add_option_function<std::string>(name, set, help), "", FlagKind::Text)
        ->check(CLI::IsMember(names));
  }
  CLI::Option* add(CLI::Option* option, const char* type_name, FlagKind kind) const {
    kinds[option->get_name()] = kind;
    // `check_repeats` refuses a second value in better words than CLI11's.
    const bool takes_many = kind == FlagKind::Texts || kind == FlagKind::Numbers;
    return option->group(heading)->type_name(type_name)->multi_option_policy(
        takes_many ? CLI::MultiOptionPolicy::TakeAll : CLI::MultiOptionPolicy::TakeLast);
  }

  CLI::App& command;
  std::map<std::string, FlagKind>& kinds;
  const char* heading;
};

}  // namespace

TrainFlags::TrainFlags(CLI::App& command) : command_(command) {
  const Section job{command, kinds_, "Model and data"};
  job.path("--config", train.config_file, "FILE",
           "These flags in TOML. The command line overrides it");
  job.path(
      "--model", train.model, "X",
      "A Hugging Face folder, a config.json for new weights, or a preset: tiny, small, medium, "
      "llama3-1b, llama3-8b, llama3-70b, llama3-405b");
  job.files("--data", train.data,
            "Token ids in 1-D .npy files, or UTF-8 text that is read as bytes");
  job.count("--steps", train.steps, 0, "The step to stop after");
  job.count("--batch", train.batch, 1, "Sequences a step, over all ranks");
  job.count("--seq", train.sequence_length, 1, "Tokens a sequence");
  job.toggle("--no-shuffle", train.shuffle, "Take sequences in file order");
  job.add(command.add_option("--seed", train.seed, "Of new weights, dropout and data order"), "N",
          FlagKind::Number)
      ->capture_default_str()
      ->check(between(0, 0x1p64, false));

  const Section mesh{command, kinds_, "Mesh"};
  mesh.count("--dp-replicate", train.dims.dp_replicate, 1, "Data-parallel replicas",
             kLargestDegree);
  mesh.count("--dp-shard", train.dims.dp_shard, 1,
             "Data-parallel ranks that shard the weights (FSDP)", kLargestDegree);
  mesh.count("--tp", train.dims.tp, 1, "Tensor-parallel ranks", kLargestDegree);
  mesh.count("--micro-batches", train.micro_batches, 1,
             "Parts of a batch, which are accumulated or pipelined");
  mesh.toggle("--no-sequence-parallel", train.plan.sequence_parallel,
              "Replicate activations between TP layers");
  mesh.toggle("--no-reshard-after-forward", train.plan.reshard_after_forward,
              "Keep FSDP's weights gathered until backward ends");
  mesh.toggle("--offload", train.plan.offload,
              "Keep FSDP's shards and optimizer in the host's memory");
  using Recompute = models::RecomputeMode;
  mesh.choice<Recompute>(
      "--recompute", train.plan.recompute,
      {{"none", Recompute::None}, {"gather", Recompute::Gather}, {"block", Recompute::Block}},
      "Keep only sequence shards, or only each block's input, for backward (default none)");

  const Section pipeline{command, kinds_, "Pipeline"};
  auto& stages = train.stages;
  pipeline.count("--pp", stages.pp, 1, "Pipeline-parallel ranks", kLargestDegree);
  pipeline.choice<ScheduleKind>("--schedule", stages.schedule,
                                {{"gpipe", ScheduleKind::GPipe},
                                 {"1f1b", ScheduleKind::OneFOneB},
                                 {"interleaved", ScheduleKind::Interleaved}},
                                "Default 1f1b");
  pipeline.count("--virtual-stages", stages.virtual_stages, 1,
                 "Stages of each rank when interleaved", kLargestDegree);
  pipeline.toggle("--recompute-stage-output", stages.recompute_output,
                  "Keep only a stage's input, and run the stage again for backward");
  pipeline.json("--hetero-configs", stages.tp, "[[2,1],[1]]",
                "The TP degree of each stage of each pipeline");
  pipeline.json("--layer-partitions", stages.blocks, "[[3,1],[4]]", "The blocks of each stage");
  pipeline.json("--pp-layouts", stages.ranks, "[[[0,1],[2]],[[3]]]", "The ranks of each stage");
  pipeline.json("--pipeline-batches", stages.batches, "[4,2]", "The sequences of each pipeline");
  pipeline.json("--pipeline-micro-batches", stages.micro_batches, "[4,1]",
                "The micro-batches of each pipeline");

  const Section optimizer{command, kinds_, "Optimizer"};
  optimizer.choice<OptimizerKind>("--optimizer", train.optimizer,
                                  {{"adamw", OptimizerKind::AdamW},
                                   {"adam", OptimizerKind::Adam},
                                   {"sgd", OptimizerKind::Sgd},
                                   {"muon", OptimizerKind::Muon}},
                                  "Default adamw, with betas 0.9 and 0.95 and eps 1e-8");
  optimizer
      .add(command.add_option("--lr", train.learning_rate.peak,
                              "The peak learning rate (default 2e-5 for a folder's weights, and "
                              "1e-3 for new ones)"),
           "X", FlagKind::Number)
      ->check(between(0, 1e9, false));
  optimizer.count("--warmup", train.learning_rate.warmup, 0, "Steps of linear warm-up");
  using Decay = LearningRateSchedule::Decay;
  optimizer.choice<Decay>(
      "--lr-schedule", train.learning_rate.decay,
      {{"constant", Decay::Constant}, {"cosine", Decay::Cosine}, {"linear", Decay::Linear}},
      "Decay from the end of warm-up to --steps (default constant)");
  optimizer.number("--weight-decay", train.weight_decay, "Of every parameter");
  optimizer.number("--clip", train.clip, "The largest gradient norm; 0 is off");
  optimizer.number("--qk-clip", train.qk_clip, "With muon, the largest attention logit; 0 is off");

  const Section machine{command, kinds_, "Machine"};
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
           "N", FlagKind::Number)
      ->transform(between(1, 4096, true));
  machine.number("--timeout", timeout_seconds_, "Seconds that a collective may wait", 0.001);

  const Section output{command, kinds_, "Output"};
  output.path("--checkpoint", train.checkpoint, "DIR",
              "Save there at the end, and resume from its newest checkpoint");
  output.count("--save-every", train.save_every, 0, "Also save after every N steps");
  output.number("--save-minutes", train.save_minutes,
                "Also save when this long has passed since the last save; 0 is off");
  output.count("--keep", train.keep, 0, "Checkpoints to keep; 0 keeps all");
  output.toggle("--allow-new-data", train.allows_new_data,
                "Resume though the data, --seq, --seed or --no-shuffle has changed");
  output.path("--export", train.export_folder, "DIR",
              "At the end, write a folder that transformers loads");
  output.toggle("--overwrite", train.overwrites,
                "Let --export replace a model that another run wrote");
  output.files("--eval-data", train.eval_data, "Held-out data, evaluated at the end");
  output.count("--eval-every", train.eval_every, 0, "Also evaluate after every N steps");
  output.count("--eval-batches", train.eval_batches, 0, "Batches of it to use, at most; 0 uses all",
               1 << 20);
  output.path("--metrics", train.metrics, "FILE", "Append a JSON line for each step");
  output.number("--peak-tflops", train.peak_tflops,
                "One device's peak, which adds mfu to the metrics");
  output.path("--tensorboard", train.tensorboard, "DIR", "Write an event file there");
  output.path("--trace", train.trace, "FILE", "Write a Chrome trace of all ranks");
  output
      .add(command.add_option("--trace-steps", train.trace_steps, "The steps to trace"), "N",
           FlagKind::Numbers)
      ->delimiter(',')
      ->capture_default_str();
}

void TrainFlags::check_repeats() const {
  for (const auto& [flag, kind] : kinds_) {
    const auto& given = command_.get_option(flag)->results();
    const bool is_number = kind == FlagKind::Number;
    const auto first = std::ranges::adjacent_find(given, [&](const auto& one, const auto& other) {
      // A long double tells seeds of 64 bits apart.
      return is_number ? std::strtold(one.c_str(), nullptr) != std::strtold(other.c_str(), nullptr)
                       : one != other;
    });
    TESSERA_CHECK(first == given.end() || kind == FlagKind::Texts || kind == FlagKind::Numbers,
                  "{} is given twice, as {} and as {}. It takes one value.", flag, first[0],
                  first[1]);
  }
}

void TrainFlags::apply_config() {
  const auto path = train.config_file;
  std::set<std::string> seen;
  for (const auto& entry : read_config_file(path)) {
    try {
      TESSERA_CHECK(kinds_.contains(entry.flag) && entry.flag != "--config",
                    "unknown key \"{}\". The keys are the flags of `tessera train --help`.",
                    entry.key);
      TESSERA_CHECK(seen.insert(entry.flag).second, "\"{}\" appears twice.", entry.flag.substr(2));
      const auto words = as_words(entry, kinds_.at(entry.flag));
      if (auto* option = command_.get_option(entry.flag); option->empty()) {
        option->add_result(words)->run_callback();
      }
    } catch (const std::exception& error) {
      detail::fail("{}: {}", path.string(), detail::message_of(error));
    }
  }
}

void TrainFlags::finish() {
  check_repeats();
  if (!train.config_file.empty()) {
    apply_config();
  }
  const bool has_batch = command_.count("--batch") > 0;
  for (const auto& [flag, value] : detail::saved_flags(train.checkpoint)) {
    if (auto* option = command_.get_option("--" + flag); option->empty()) {
      option->add_result(value)->run_callback();
    }
  }
  if (const auto& batches = train.stages.batches; !batches.empty() && !has_batch) {
    train.batch = std::reduce(batches.begin(), batches.end());
  }
  if (command_.count("--model") == 0) {
    train.model = detail::default_model();
  }
  detail::check_model_source(train.model);
  if (command_.count("--trace-steps") == 0 && train.steps == 1) {
    train.trace_steps = {1};
  }
  world.timeout = std::chrono::milliseconds(std::llround(1000 * timeout_seconds_));
}

}  // namespace tessera::cli
