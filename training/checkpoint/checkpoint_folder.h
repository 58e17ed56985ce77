#pragma once

#include <tessera/training/checkpoint/checkpoint_format.h>

// The checkpoints in one folder: how they are named, when they appear, and which may be deleted.
namespace tessera::detail {

Path step_folder(const Path& folder, int64_t step);
/// Whether `step_folder` gives this name.
bool is_step_name(const std::string& name);
/// Where a checkpoint is written until `publish` renames it.
Path unfinished_folder(const Path& folder, int64_t step);
/// Nothing if there is no checkpoint, or no such folder.
std::optional<int64_t> newest_step(const Path& folder, int64_t before = INT64_MAX);
/// Nothing if there is no checkpoint, or if its manifest cannot be read. Loading it says why.
std::optional<Manifest> newest_manifest(const Path& folder);

/// Throws if `folder` is one checkpoint, where a folder of them is meant, or if its only
/// checkpoints have names under which they would not be found.
void check_not_a_step(const Path& folder);
/// Throws if a later checkpoint would hide this one, or if it would replace something that is
/// neither its run's own nor the checkpoint of `loaded_step`.
void check_place_for(const Manifest& manifest, const Path& folder,
                     std::optional<int64_t> loaded_step);
void remove_unfinished(const Path& folder);
/// Renames a finished checkpoint to its `step_folder`, atomically.
void publish(const Path& folder, int64_t step);
/// Deletes the run's old checkpoints. One stays if either its own `keep` or that of `newest` asks
/// for it.
void prune(const Path& folder, const Manifest& newest);

}  // namespace tessera::detail
