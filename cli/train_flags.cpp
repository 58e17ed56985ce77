#include "train_flags.h"

#include <tessera/training/run/model_source.h>
#include <tessera/training/run/resumption.h>

#include "flag_section.h"

namespace tessera::cli {
TrainFlags::TrainFlags(CLI::App& command, Command kind) : command_(command) {
  add_model_flags();
  if (kind != Command::Generate) {
    add_data_flags(kind);
  }
  if (kind != Command::Tokenize && kind != Command::Propose) {
    add_mesh_flags();
  }
  if (kind != Command::Tokenize) {
    add_machine_flags();
  }
  if (kind == Command::Train || kind == Command::Propose) {
    add_optimizer_flags();
  }
  if (kind == Command::Train) {
    add_output_flags();
  }
}

void TrainFlags::add_model_flags() {
  const Section model{command_, kinds_, "Model"};
  model.path("--config", train.config_file, "FILE",
             "These flags in TOML. The command line overrides it");
  model.path(
      "--model", train.model, "X",
      "A Hugging Face folder, a .pt2 of torch.export, a config.json for new weights, or a preset: "
      "tiny, small, medium, llama3-1b, llama3-8b, llama3-70b, llama3-405b, mixtral-8x7b, "
      "deepseek-v3");
  model.path("--tokenizer", train.tokenizer, "X",
             "A folder, or bytes (default the model's, or else bytes)");
  model.path("--adapter", train.tuning.adapter, "DIR",
             "A PEFT folder, whose adapters are put on the model");
  model
      .add(command_.add_option("--seed", train.seed,
                               "Of new weights, dropout, data order and sampling"),
           "N", FlagKind::Number)
      ->capture_default_str()
      ->check(between(0, 0x1p64, false));
}

void TrainFlags::add_data_flags(Command kind) {
  const Section data{command_, kinds_, "Data"};
  data.files("--data", train.data,
             "Files or folders: text, JSON Lines, Parquet, or token ids in 1-D .npy files");
  data.add(command_.add_option("--encoding", train.encoding,
                               "Of text and JSON Lines, as Python names it"),
           "X", FlagKind::Text)
      ->capture_default_str();
  if (kind != Command::Tokenize) {
    data.count("--batch", train.batch, 1, "Sequences a step, over all ranks");
    data.count("--seq", train.sequence_length, 1,
               "Tokens a sequence. The default fits the longest conversation, and the model");
  }
  if (kind == Command::Train) {
    data.count("--steps", train.steps, 0, "The step to stop after");
    data.number("--epochs", train.epochs, "Passes over the data, in place of --steps");
    data.toggle("--no-shuffle", train.shuffle, "Take sequences in file order");
  }
}

void TrainFlags::add_mesh_flags() {
  const Section mesh{command_, kinds_, "Mesh"};
  mesh.count("--dp-replicate", train.dims.dp_replicate, 1, "Data-parallel replicas",
             kLargestDegree);
  mesh.count("--dp-shard", train.dims.dp_shard, 1,
             "Data-parallel ranks that shard the weights (FSDP)", kLargestDegree);
  mesh.count("--tp", train.dims.tp, 1, "Tensor-parallel ranks", kLargestDegree);
  mesh.count("--cp", train.dims.cp, 1,
             "Context-parallel ranks, which share each sequence and shard the weights",
             kLargestDegree);
  mesh.count("--ep", train.dims.ep, 1, "How many of a stage's ranks the experts are spread over",
             kLargestDegree);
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

  const Section pipeline{command_, kinds_, "Pipeline"};
  auto& stages = train.stages;
  pipeline.count("--pp", stages.pp, 1, "Pipeline-parallel ranks", kLargestDegree);
  pipeline.choice<ScheduleKind>("--schedule", stages.schedule,
                                {{"gpipe", ScheduleKind::GPipe},
                                 {"1f1b", ScheduleKind::OneFOneB},
                                 {"interleaved", ScheduleKind::Interleaved},
                                 {"zero-bubble", ScheduleKind::ZeroBubble},
                                 {"zbv", ScheduleKind::ZeroBubbleV}},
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
}

void TrainFlags::add_optimizer_flags() {
  const Section optimizer{command_, kinds_, "Optimizer"};
  optimizer.choice<OptimizerKind>("--optimizer", train.optimizer,
                                  {{"adamw", OptimizerKind::AdamW},
                                   {"adam", OptimizerKind::Adam},
                                   {"sgd", OptimizerKind::Sgd},
                                   {"muon", OptimizerKind::Muon}},
                                  "Default adamw");
  optimizer
      .add(
          command_.add_option(
              "--lr", train.learning_rate.peak,
              "The peak learning rate (default 2e-5 for a folder's weights, 2e-4 for adapters, and "
              "1e-3 for new weights)"),
          "X", FlagKind::Number)
      ->check(between(0, 1e9, false));
  optimizer.count("--warmup", train.learning_rate.warmup, 0, "Steps of linear warm-up");
  using Decay = LearningRateSchedule::Decay;
  optimizer.choice<Decay>(
      "--lr-schedule", train.learning_rate.decay,
      {{"constant", Decay::Constant}, {"cosine", Decay::Cosine}, {"linear", Decay::Linear}},
      "Decay from the end of warm-up to --steps (default constant)");
  optimizer.number("--min-lr", train.learning_rate.floor, "The rate that the decay ends at");
  optimizer.number("--beta1", train.beta1, "Adam's decay of the mean of the gradients");
  optimizer.number("--beta2", train.beta2, "And of the mean of their squares");
  optimizer.number("--eps", train.eps, "Added to the root of that mean");
  optimizer.number("--weight-decay", train.weight_decay,
                   "Of every parameter but those of --no-decay");
  optimizer.patterns("--no-decay", train.no_decay,
                     "Parameters without weight decay, as bias,*norm");
  optimizer.number("--clip", train.clip, "The largest gradient norm; 0 is off");
  optimizer.number("--qk-clip", train.qk_clip, "With muon, the largest attention logit; 0 is off");
  optimizer
      .add(command_.add_option("--router-loss", train.router_loss,
                               "The weight of the experts' balancing loss (default the config's "
                               "for new weights or under output_router_logits, otherwise 0)"),
           "X", FlagKind::Number)
      ->check(between(0, 1e9, false));

  const Section tuning{command_, kinds_, "Tuning"};
  tuning.count("--lora-rank", lora_rank_, 0, "Train new adapters of this rank alone; 0 is off",
               kLargestDegree);
  tuning
      .add(command_.add_option("--lora-alpha", lora_.alpha,
                               "Their scale times their rank (default twice the rank)"),
           "X", FlagKind::Number)
      ->check(between(0, 1e9, false));
  tuning.number("--lora-dropout", lora_.dropout, "Of their inputs");
  tuning.patterns("--lora-targets", train.tuning.lora_targets,
                  "Their layers, as q_proj,v_proj (default all in the blocks)");
  tuning.patterns("--freeze", train.tuning.frozen,
                  "Parameters that are not trained, as embed_tokens,layers.[0-3]");
}

void TrainFlags::add_machine_flags() {
  const Section machine{command_, kinds_, "Machine"};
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
      .add(command_.add_option("--threads", world.threads,
                               "Of each rank (default cores / local ranks)"),
           "N", FlagKind::Number)
      ->transform(between(1, 4096, true));
  machine.number("--timeout", timeout_seconds_, "Seconds that a collective may wait", 0.001);
}

void TrainFlags::add_output_flags() {
  const Section output{command_, kinds_, "Output"};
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
  output.choice<c10::ScalarType>(
      "--export-dtype", train.export_options.dtype,
      {{"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}},
      "The stored type (default fp32)");
  output.number("--export-file-mb", export_file_mb_,
                "Split an export into files of this size, with an index", 0.001);
  output.path("--export-adapter", train.export_adapter, "DIR",
              "At the end, write the adapters as a PEFT folder");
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
      .add(command_.add_option("--trace-steps", train.trace_steps, "The steps to trace"), "N",
           FlagKind::Numbers)
      ->delimiter(',')
      ->capture_default_str();
}

bool TrainFlags::has(const std::string& flag) const {
  return kinds_.contains(flag) && command_.count(flag) > 0;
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
                    "unknown key \"{}\". The keys are the flags of `tessera {} --help`.", entry.key,
                    command_.get_name());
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
  const bool has_batch = has("--batch");
  const bool has_steps = has("--steps");
  TESSERA_CHECK(!has_steps || train.epochs == 0,
                "--steps and --epochs both say when to stop. Give one.");
  TESSERA_CHECK(!has("--epochs") || train.epochs > 0, "--epochs must be positive.");
  for (const auto& [flag, value] : detail::saved_flags(train.checkpoint)) {
    if (auto* option = command_.get_option("--" + flag);
        option->empty() && !(flag == "epochs" && has_steps)) {
      option->add_result(shielded(value))->run_callback();
    }
  }
  if (const auto& batches = train.stages.batches; !batches.empty() && !has_batch) {
    train.batch = std::reduce(batches.begin(), batches.end());
  }
  if (!has("--model")) {
    train.model = detail::default_model();
  }
  detail::check_model_source(train.model);
  if (!has("--trace-steps") && train.steps == 1) {
    train.trace_steps = {1};
  }
  for (const char* flag : {"--lora-alpha", "--lora-dropout", "--lora-targets"}) {
    TESSERA_CHECK(lora_rank_ > 0 || !has(flag), "{} needs --lora-rank.", flag);
  }
  if (lora_.rank = lora_rank_; lora_rank_ > 0) {
    TESSERA_CHECK(train.tuning.adapter.empty(),
                  "--adapter has a rank of its own, so leave out --lora-rank.");
    train.tuning.lora = lora_;
  }
  train.fits_longest_example = !has("--seq");
  train.export_options.largest_file = std::llround(1e6 * export_file_mb_);
  world.timeout = std::chrono::milliseconds(std::llround(1000 * timeout_seconds_));
}

}  // namespace tessera::cli
