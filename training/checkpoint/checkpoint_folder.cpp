#include <charconv>

#include <fcntl.h>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>

namespace tessera::detail {
namespace {

constexpr std::string_view kWhole = "step-";
constexpr std::string_view kUnfinished = ".unfinished-step-";

std::string step_name(std::string_view prefix, int64_t step) {
  return fmt::format("{}{:08}", prefix, step);
}

std::optional<int64_t> step_in(std::string_view name, std::string_view prefix) {
  int64_t step = -1;
  const char* const end = name.data() + name.size();
  const bool matches = name.starts_with(prefix) &&
                       std::from_chars(name.data() + prefix.size(), end, step).ptr == end;
  return matches && step >= 0 ? std::optional(step) : std::nullopt;
}

/// The entries that `step_name` names, oldest first. A "step-100" beside them is the user's.
std::map<int64_t, Path> list_steps(const Path& folder, std::string_view prefix) {
  std::map<int64_t, Path> steps;
  if (is_directory(folder)) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (const auto step = step_in(name, prefix); step && name == step_name(prefix, *step)) {
        steps[*step] = entry.path();
      }
    }
  }
  return steps;
}

std::optional<Manifest> try_manifest(const Path& checkpoint) {
  std::optional<Manifest> manifest;
  failure_of([&] { manifest = read_manifest(checkpoint); });
  return manifest;
}

/// The manifest of a checkpoint that is as it was saved. One that the user has moved, linked or
/// added files to is the user's.
std::optional<Manifest> untouched_manifest(const Path& folder, int64_t step) {
  const auto checkpoint = step_folder(folder, step);
  auto manifest = try_manifest(checkpoint);
  const bool is_untouched = manifest && manifest->info.step == step && !is_symlink(checkpoint) &&
                            has_only_its_files(checkpoint, *manifest);
  return is_untouched ? manifest : std::nullopt;
}

}  // namespace

Path step_folder(const Path& folder, int64_t step) {
  return folder / step_name(kWhole, step);
}

bool is_step_name(const std::string& name) {
  return name == step_name(kWhole, step_in(name, kWhole).value_or(0));
}

Path unfinished_folder(const Path& folder, int64_t step) {
  return folder / step_name(kUnfinished, step);
}

std::optional<int64_t> newest_step(const Path& folder, int64_t before) {
  auto steps = list_steps(folder, kWhole);
  steps.erase(steps.lower_bound(before), steps.end());
  return steps.empty() ? std::nullopt : std::optional(steps.rbegin()->first);
}

std::optional<Manifest> newest_manifest(const Path& folder) {
  const auto step = newest_step(folder);
  return step ? try_manifest(step_folder(folder, *step)) : std::nullopt;
}

void check_not_a_step(const Path& folder) {
  // The name alone counts too, since that step may have been pruned or mistyped.
  const auto normal = (absolute(folder) / "").lexically_normal().parent_path();
  const bool is_named_so =
      step_in(normal.filename().string(), kWhole) && newest_step(normal.parent_path());
  TESSERA_CHECK(newest_step(folder) || !(is_named_so || try_manifest(folder)),
                "{} is one step, where a folder of steps is meant. Name the folder above it to go "
                "on from the newest, or copy the step into a new folder and name that.",
                folder.string());
  if (!is_directory(folder) || newest_step(folder)) {
    return;
  }
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const bool is_unfinished = entry.path().filename().string().starts_with(kUnfinished);
    if (const auto manifest = is_unfinished ? std::nullopt : try_manifest(entry)) {
      fail(
          "{} is a checkpoint under another name. Rename it to {} to go on from it, or name a new "
          "folder for a new run.",
          entry.path().string(), step_folder(folder, manifest->info.step).string());
    }
  }
}

void check_place_for(const Manifest& manifest, const Path& folder,
                     std::optional<int64_t> loaded_step) {
  const int64_t step = manifest.info.step;
  const int64_t newest = newest_step(folder).value_or(-1);
  TESSERA_CHECK(newest <= step,
                "cannot save step {}: {} would be loaded in its place. Go on from that checkpoint, "
                "move it away, or save in another folder.",
                step, step_folder(folder, newest).string());
  if (newest == step) {
    const auto present = untouched_manifest(folder, step);
    TESSERA_CHECK(present && (present->run == manifest.run || step == loaded_step),
                  "cannot save step {}: {} holds files that this run did not save. Move it away, "
                  "or save in another folder.",
                  step, step_folder(folder, step).string());
  }
}

void remove_unfinished(const Path& folder) {
  for (const auto& [step, path] : list_steps(folder, kUnfinished)) {
    remove_all(path);
  }
}

void publish(const Path& folder, int64_t step) {
  const auto unfinished = unfinished_folder(folder, step);
  const auto whole = step_folder(folder, step);
  sync_folder(unfinished);
  const int status = exists(whole) ? renameat2(AT_FDCWD, unfinished.c_str(), AT_FDCWD,
                                               whole.c_str(), RENAME_EXCHANGE)
                                   : std::rename(unfinished.c_str(), whole.c_str());
  TESSERA_CHECK(status == 0, "cannot write {}: {}.", whole.string(), std::strerror(errno));
  sync_folder(folder);
  remove_all(unfinished);
}

void prune(const Path& folder, const Manifest& newest) {
  if (newest.keep == 0) {
    return;
  }
  const auto steps = list_steps(folder, kWhole);
  int64_t newer = 0;
  for (auto entry = steps.rbegin(); entry != steps.rend(); ++entry) {
    const auto saved = untouched_manifest(folder, entry->first);
    if (!saved || saved->run != newest.run) {
      continue;
    }
    if (saved->keep > 0 && newer >= std::max(saved->keep, newest.keep)) {
      // Renamed first, so that a half-removed one never passes for a checkpoint.
      const auto doomed = unfinished_folder(folder, newest.info.step);
      rename(entry->second, doomed);
      remove_all(doomed);
    }
    ++newer;
  }
}

}  // namespace tessera::detail
