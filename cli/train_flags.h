#pragma once

#include <CLI/CLI.hpp>

#include <tessera/training/trainer.h>

namespace tessera::cli {

/// What a flag takes.
enum class FlagKind : uint8_t { Switch, Number, Text, Texts, Numbers, Lists };

enum class Command : uint8_t { Train, Eval, Generate, Tokenize, Propose };

/// The flags of `tessera train`, or those of them that another command has.
class TrainFlags {
 public:
  explicit TrainFlags(CLI::App& command, Command kind = Command::Train);

  /// Call it after parsing. What the command line left out comes from --config, and what that
  /// leaves out from the checkpoint that the run goes on from.
  void finish();

  TrainOptions train;
  WorldOptions world{.keeps_freed_memory = true};

 private:
  void add_model_flags();
  void add_data_flags(Command kind);
  void add_mesh_flags();
  void add_optimizer_flags();
  void add_machine_flags();
  void add_output_flags();
  bool has(const std::string& flag) const;
  void check_repeats() const;
  void apply_config();

  CLI::App& command_;
  std::map<std::string, FlagKind> kinds_;
  double timeout_seconds_ = 300;
  double export_file_mb_ = 5000;
  int64_t lora_rank_ = 0;
  LoraOptions lora_;
};

}  // namespace tessera::cli
