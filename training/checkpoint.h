#pragma once

#include <filesystem>
#include <future>

#include <tessera/plans/state_dict.h>
#include <tessera/runtime/world.h>

namespace tessera {

struct CheckpointOptions {
  /// How many of the run's newest checkpoints to keep. Zero keeps all. A checkpoint is never
  /// deleted sooner than the `keep` that it was saved under allows.
  int64_t keep = 0;
  /// `save` returns once it has copied this rank's part, and a thread writes it.
  bool background = false;
  /// `load` may round a value that the dtype of its tensor cannot hold. Otherwise that is an error.
  bool allows_narrowing = false;
  /// `save` takes the first replica of a floating tensor without comparing the others. Replicas on
  /// unlike processors drift apart by rounding, even in a correct program.
  bool allows_drift = false;
};

struct CheckpointInfo {
  int64_t step = 0;
  /// Any text to keep with the tensors, such as the settings of the run.
  std::map<std::string, std::string> notes;
  /// The tensors may have diverged, so this save deletes no earlier checkpoint.
  bool is_suspect = false;
};

/// Saves and loads named tensors, distributed or plain, and the random state, in a folder that all
/// ranks can reach. Any mesh loads what any other saved. Every rank must make each call.
/// A Checkpointer starts a run of its own, unless `load` finds one to go on with.
class Checkpointer {
 public:
  Checkpointer(World world, std::filesystem::path folder, const CheckpointOptions& options = {});
  Checkpointer(Checkpointer&&) = default;
  Checkpointer& operator=(Checkpointer&&) = default;
  /// Throws if this rank's part of a background save, for which nothing has waited, has failed.
  ~Checkpointer() noexcept(false);

  /// All or nothing: a checkpoint appears once every rank's part is on disk, and an interrupted
  /// save never harms an earlier one. Each element is written by one rank. It is an error if
  /// replicas differ, or if the folder has a later step, which `load` would take in its place.
  void save(const StateDict& state, const CheckpointInfo& info);
  /// Returns when a background save is whole, or throws why it is not.
  void wait();
  /// Whether this rank's part of a background save has failed already. It neither waits nor
  /// communicates, so any rank may call it alone.
  bool has_failed() const;
  /// Overwrites the tensors of `state` from the newest checkpoint, if there is any. Damage, or
  /// tensors that do not fit, are an error on every rank before anything changes. It never falls
  /// back to an older checkpoint.
  std::optional<CheckpointInfo> load(const StateDict& state);

 private:
  World world_;
  std::filesystem::path folder_;
  CheckpointOptions options_;
  std::string run_;
  std::optional<int64_t> loaded_step_;
  /// Why this rank's part was not written, or nothing.
  std::shared_future<std::string> writing_;
};

/// `state` with `prefix` and a dot before each name, for merging several into one.
StateDict with_prefix(const std::string& prefix, const StateDict& state);

}  // namespace tessera
