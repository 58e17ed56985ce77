#include <random>

#include <sys/stat.h>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/checkpoint/fingerprint.h>
#include <tessera/training/run/run_record.h>

namespace tessera::detail {
namespace {

/// Tells a checkpoint folder from a copy of it. A moved folder keeps its inode, and one restored
/// from a backup keeps its path, but a copy has neither. The path is stored as a checksum, since it
/// need not be valid UTF-8.
nlohmann::json identity_of(const Path& folder) {
  struct stat status{};
  stat(folder.c_str(), &status);
  const auto newest = newest_manifest(folder);
  return {{"inode", status.st_ino},
          {"path", in_hex(checksum_of(canonical(folder).string()))},
          {"checkpoints", newest ? newest->run : ""}};
}

bool is_same_folder(const nlohmann::json& then, const nlohmann::json& now) {
  // The user may have put another run's checkpoints in place of the folder's own.
  const auto checkpoints = then.at("checkpoints").get<std::string>();
  return (then.at("inode") == now.at("inode") || then.at("path") == now.at("path")) &&
         (checkpoints.empty() || checkpoints == now.at("checkpoints").get<std::string>());
}

}  // namespace

RunRecord RunRecord::of(const Path& folder, const std::string& recipe) {
  std::random_device random;
  RunRecord record{fmt::format("{:08x}{:08x}", random(), random()), recipe};
  if (folder.empty()) {
    return record;
  }
  // A record that is absent or damaged gives the run nothing to replace.
  failure_of([&] {
    const auto kept = read_json(folder / kFile);
    const bool has_steps = newest_step(folder).has_value();
    if (is_same_folder(kept.at("folder"), identity_of(folder)) &&
        (has_steps || kept.at("recipe").get<std::string>() == recipe)) {
      record.name = kept.at("name").get<std::string>();
      record.is_inherited = true;
      if (has_steps) {
        kept.at("exports").get_to(record.exports);
      }
    }
  });
  return record;
}

void RunRecord::keep_in(const Path& folder) const {
  if (folder.empty()) {
    return;
  }
  failure_of([&] {
    const nlohmann::json kept{
        {"folder", identity_of(folder)}, {"name", name}, {"recipe", recipe}, {"exports", exports}};
    const auto unfinished = (folder / kFile) += ".new";
    write_synced(unfinished, kept.dump() + "\n");
    rename(unfinished, folder / kFile);
  });
}

}  // namespace tessera::detail
