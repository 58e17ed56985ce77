#pragma once

#include <filesystem>
#include <future>

#include <tessera/dtensor/comm/world.h>
#include <tessera/plans/state_dict.h>

namespace tessera {

struct CheckpointOptions {
  /// How many of the newest checkpoints to keep. Zero keeps all.
  int64_t keep = 0;
  /// `save` returns once it has copied this rank's part, and a thread writes it.
  bool background = false;
};

struct CheckpointInfo {
  int64_t step = 0;
  /// Any text to keep with the tensors, such as the settings of the run.
  std::map<std::string, std::string> notes;
};

/// Saves and loads named tensors, distributed or plain, and the random state, in a folder that all
/// ranks can reach. Any mesh loads what any other saved. Every rank must make each call.
class Checkpointer {
 public:
  Checkpointer(World world, std::filesystem::path folder, const CheckpointOptions& options = {});
  Checkpointer(Checkpointer&&) = default;
  Checkpointer& operator=(Checkpointer&&) = default;
  /// Throws if this rank's part of a background save, for which nothing has waited, has failed.
  ~Checkpointer() noexcept(false);

  /// All or nothing: a checkpoint appears once every rank's part is on disk, and an interrupted
  /// save never harms an earlier one. Each element is written by one rank.
  void save(const StateDict& state, const CheckpointInfo& info);
  /// Returns when a background save is whole, or throws why it is not.
  void wait();
  /// Overwrites the tensors of `state` from the newest checkpoint, if there is any. Damage, or
  /// tensors that do not fit, are an error on every rank before anything changes. It never falls
  /// back to an older checkpoint.
  std::optional<CheckpointInfo> load(const StateDict& state);

 private:
  World world_;
  std::filesystem::path folder_;
  CheckpointOptions options_;
  std::future<void> writing_;
};

/// `state` with `prefix` and a dot before each name, for merging several into one.
StateDict with_prefix(const std::string& prefix, const StateDict& state);

}  // namespace tessera
