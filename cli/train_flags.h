#pragma once

#include <CLI/CLI.hpp>

#include <tessera/training/trainer.h>

namespace tessera::cli {

/// The flags of `tessera train`.
class TrainFlags {
 public:
  explicit TrainFlags(CLI::App& command);

  /// Call it after parsing. It fills in, from --config, what the command line left out.
  void finish();

  TrainOptions train;
  WorldOptions world;

 private:
  CLI::App& command_;
  std::filesystem::path config_;
  double timeout_seconds_ = 300;
};

}  // namespace tessera::cli
