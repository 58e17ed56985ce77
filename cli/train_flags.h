#pragma once

#include <CLI/CLI.hpp>

#include <tessera/training/trainer.h>

namespace tessera::cli {

/// What a flag takes.
enum class FlagKind : uint8_t { Switch, Number, Text, Texts, Numbers, Lists };

/// The flags of `tessera train`.
class TrainFlags {
 public:
  explicit TrainFlags(CLI::App& command);

  /// Call it after parsing. What the command line left out comes from --config, and what that
  /// leaves out from the checkpoint that the run goes on from.
  void finish();

  TrainOptions train;
  WorldOptions world{.keeps_freed_memory = true};

 private:
  void check_repeats() const;
  void apply_config();

  CLI::App& command_;
  std::map<std::string, FlagKind> kinds_;
  double timeout_seconds_ = 300;
};

}  // namespace tessera::cli
