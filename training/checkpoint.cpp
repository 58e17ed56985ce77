#include <charconv>

#include <ATen/Context.h>
#include <fcntl.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tessera/dtensor/comm/world_state.h>
#include <tessera/dtensor/io/shards.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/values.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/training/catalogue.h>
#include <tessera/training/checkpoint.h>
#include <tessera/training/checkpoint_format.h>

namespace tessera {

using namespace detail;
namespace fs = std::filesystem;

namespace {

constexpr std::string_view kWhole = "step-";
constexpr std::string_view kUnfinished = ".unfinished-step-";
/// LibTorch's CPU generator, which serves plain tensors.
const char* const kGenerator = "random.cpu_generator";

Path step_folder(const Path& folder, std::string_view prefix, int64_t step) {
  return folder / fmt::format("{}{:08}", prefix, step);
}

/// The folders that `step_folder` names, oldest first. A "step-100" beside them is the user's.
std::map<int64_t, Path> list_steps(const Path& folder, std::string_view prefix) {
  std::map<int64_t, Path> steps;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with(prefix)) {
      std::from_chars(&name[prefix.size()], name.data() + name.size(), step);
      if (name == step_folder(folder, prefix, step).filename()) {
        steps[step] = entry.path();
      }
    }
  }
  return steps;
}

void remove_unfinished(const Path& folder) {
  for (const auto& [step, path] : list_steps(folder, kUnfinished)) {
    remove_all(path);
  }
}

/// Runs `action`, and throws on every rank if it threw on any. Returns rank 0's result.
std::string together(const World& world, std::string_view purpose,
                     const std::function<std::string()>& action) {
  std::string outcome;
  try {
    outcome = "+" + action();
  } catch (const std::exception& error) {
    outcome = "-" + message_of(error);
  }
  const auto outcomes = everyone_in(world).exchange(purpose, outcome);
  for (const auto& other : outcomes) {
    TESSERA_CHECK(other.starts_with('+'), "{}", other.substr(1));
  }
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    TESSERA_CHECK(outcomes[rank] == outcomes[0], "cannot {}: rank 0 has {}, but rank {} has {}.",
                  purpose, outcomes[0].substr(1), rank, outcomes[rank].substr(1));
  }
  return outcomes[0].substr(1);
}

Region region_on_this_rank(const at::Tensor& tensor) {
  const auto* state = state_of(tensor);
  return state != nullptr ? state->spec->region() : whole_region(tensor.sizes().vec());
}

/// Of the replicas of a piece, the first saves it.
std::optional<Piece> owned_piece(at::Tensor tensor, bool is_leader, bool copies) {
  bool is_first = is_leader;
  if (const auto* state = state_of(tensor)) {
    const auto spec = state->spec;
    if (spec->layout != spec->layout.reduced()) {
      tensor = moved_to(tensor, make_spec(spec->mesh, spec->layout.reduced()));
    }
    const auto& grid = spec->grid();
    is_first =
        grid.line(grid.all_axes() & ~spec->layout.axes_where(&AxisState::is_cut)).group->index() ==
        0;
  }
  const auto values = local_values(tensor);
  if (!is_first || values.numel() == 0) {
    return std::nullopt;
  }
  return Piece{region_on_this_rank(tensor),
               dense_on_host(values.to(values.options().device(at::kCPU), false, copies))};
}

/// Gives a finished checkpoint its name in one step, and only then removes older ones.
void publish(const Path& folder, int64_t step, int64_t keep) {
  const auto unfinished = step_folder(folder, kUnfinished, step);
  const auto whole = step_folder(folder, kWhole, step);
  sync_folder(unfinished);
  const int status = exists(whole) ? renameat2(AT_FDCWD, unfinished.c_str(), AT_FDCWD,
                                               whole.c_str(), RENAME_EXCHANGE)
                                   : std::rename(unfinished.c_str(), whole.c_str());
  TESSERA_CHECK(status == 0, "cannot write {}: {}.", whole.string(), std::strerror(errno));
  sync_folder(folder);
  remove_all(unfinished);
  auto steps = list_steps(folder, kWhole);
  for (auto oldest = steps.begin(); keep > 0 && std::ssize(steps) > keep && oldest->first != step;
       oldest = steps.erase(oldest)) {
    // Renamed first, so that a half-removed one never passes for a checkpoint.
    rename(oldest->second, unfinished);
    remove_all(unfinished);
  }
}

/// Waits for the save. Empty if it succeeded.
std::string failure_of(std::future<void>& writing) {
  try {
    writing.get();
    return {};
  } catch (const std::exception& error) {
    return "the checkpoint was not saved: " + message_of(error);
  }
}

}  // namespace

Checkpointer::Checkpointer(World world, fs::path folder, const CheckpointOptions& options)
    : world_(std::move(world)), folder_(std::move(folder)), options_(options) {
  make_folder(folder_);
}

Checkpointer::~Checkpointer() noexcept(false) {
  if (std::uncaught_exceptions() == 0 && writing_.valid()) {
    const auto failure = failure_of(writing_);
    TESSERA_CHECK(failure.empty(), "{}", failure);
  }
}

void Checkpointer::save(const StateDict& state, const CheckpointInfo& info) {
  wait();
  const at::NoGradGuard no_grad;
  TESSERA_CHECK(info.step >= 0, "Checkpointer: the step must not be negative, but is {}.",
                info.step);
  auto all = state;
  all[kGenerator] = at::detail::getDefaultCPUGenerator().get_state();

  const auto unfinished = step_folder(folder_, kUnfinished, info.step);
  together(world_, "save a checkpoint", [&] { return fmt::format("step {}", info.step); });
  together(world_, "make a checkpoint's folder", [&] {
    if (world_.rank() == 0) {
      remove_unfinished(folder_);
      make_folder(unfinished);
    }
    return "";
  });
  const Catalogue catalogue(world_, all);
  const Manifest manifest{info, world_.size(), random_state(), catalogue.shapes};
  std::map<std::string, Piece> pieces;
  for (const auto& name : catalogue.own) {
    if (auto piece =
            owned_piece(all[name], world_.rank() == catalogue.leader, options_.background)) {
      pieces.emplace(name, std::move(*piece));
    }
  }
  static int64_t saves = 0;
  // The rank that finishes last publishes. They count through the store, which any thread may use.
  writing_ = std::async(std::launch::async,
                        [manifest, unfinished, pieces = std::move(pieces), rank = world_.rank(),
                         keep = options_.keep, key = fmt::format("saved/{}", saves++)] {
                          write_pieces(unfinished, rank, pieces);
                          if (rank == 0) {
                            write_manifest(unfinished, manifest);
                          }
                          if (Job::get().store->add(key, 1) == manifest.ranks) {
                            publish(unfinished.parent_path(), manifest.info.step, keep);
                          }
                        });
  if (!options_.background) {
    wait();
  }
}

void Checkpointer::wait() {
  if (!writing_.valid()) {
    return;
  }
  const auto failure = failure_of(writing_);
  for (const auto& reported : everyone_in(world_).exchange("finish a checkpoint", failure)) {
    if (!reported.empty()) {
      // Every rank has stopped writing. On a full disk, the user needs that space back.
      together(world_, "remove a failed checkpoint", [&] {
        if (world_.rank() == 0) {
          remove_unfinished(folder_);
        }
        return "";
      });
      fail("{}", reported);
    }
  }
}

std::optional<CheckpointInfo> Checkpointer::load(const StateDict& state) {
  wait();
  auto all = state;
  auto generator = at::detail::getDefaultCPUGenerator();
  all[kGenerator] = generator.get_state();
  const Path newest = together(world_, "find the newest checkpoint", [&] {
    const auto steps = list_steps(folder_, kWhole);
    return steps.empty() ? "none" : steps.rbegin()->second.filename().string();
  });
  if (newest == "none") {
    return std::nullopt;
  }
  const Catalogue catalogue(world_, all);
  std::optional<CheckpointReader> reader;
  together(world_, "check a checkpoint", [&] {
    const auto damaged = [&](const std::exception& error) {
      fail(
          "the newest checkpoint is damaged: {}\nRestore it, or remove {} to go on from an earlier "
          "one.",
          message_of(error), (folder_ / newest).string());
    };
    try {
      reader.emplace(folder_ / newest);
    } catch (const std::exception& error) {
      damaged(error);
    }
    check_shapes(catalogue.shapes, reader->manifest().shapes, (folder_ / newest).string());
    std::map<std::string, Region> wanted;
    for (const auto& [name, tensor] : all) {
      wanted[name] = region_on_this_rank(tensor);
    }
    try {
      reader->find(wanted, world_.rank());
    } catch (const std::exception& error) {
      damaged(error);
    }
    return "";
  });
  const auto& checked = reader.value();
  for (const auto& [name, tensor] : all) {
    overwrite(tensor, [&](const Region& region) { return checked.read(name, region); });
  }
  generator.set_state(all[kGenerator]);
  random_state() = checked.manifest().random;
  return checked.manifest().info;
}

StateDict with_prefix(const std::string& prefix, const StateDict& state) {
  StateDict renamed;
  for (const auto& [name, tensor] : state) {
    renamed[fmt::format("{}.{}", prefix, name)] = tensor;
  }
  return renamed;
}

}  // namespace tessera
