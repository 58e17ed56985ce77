#include <random>

#include <ATen/Context.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/values.h>
#include <tessera/training/checkpoint.h>
#include <tessera/training/checkpoint/catalogue.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/checkpoint/replicas.h>
#include <tessera/training/optim/blanks.h>

namespace tessera {

using namespace detail;

namespace {

/// Random, and the same on every rank.
std::string new_id(const World& world) {
  std::random_device random;
  return everyone_in(world).exchange("save a checkpoint",
                                     fmt::format("{:08x}{:08x}", random(), random()))[0];
}

/// This rank's part of the tensor's true values. It may alias the tensor.
Piece held_piece(const at::Tensor& tensor) {
  return {local_region(tensor), local_values(without_partials(tensor))};
}

/// Of the replicas of a piece, the first saves it.
bool is_first_replica(const at::Tensor& tensor, bool is_leader) {
  return is_distributed_tensor(tensor) ? replica_group(tensor).index() == 0 : is_leader;
}

/// The pieces that this rank is to write, once all replicas are known to be equal.
std::map<std::string, Piece> pieces_to_save(const World& world, const StateDict& state,
                                            const Catalogue& catalogue,
                                            const CheckpointOptions& options) {
  std::map<std::string, Piece> pieces;
  std::map<std::string, PieceSums> sums;
  for (const auto& [name, tensor] : state) {
    const bool is_written = catalogue.own.contains(name) &&
                            product(sizes_of(local_region(tensor))) > 0 &&
                            is_first_replica(tensor, world.rank() == catalogue.leader);
    if (is_blank(tensor)) {
      if (is_written) {
        pieces[name] = {local_region(tensor), {}};
      }
      continue;
    }
    const bool compares = world.size() > 1 && !(options.allows_drift && tensor.is_floating_point());
    auto piece = held_piece(tensor);
    if (compares) {
      piece.values = dense_on_host(piece.values);
      sums[name] = PieceSums::of(piece);
    }
    if (is_written) {
      piece.values = dense_on_host(piece.values);
      if (options.background && piece.values.is_alias_of(local_values(tensor))) {
        piece.values = piece.values.clone();
      }
      pieces.emplace(name, std::move(piece));
    }
  }
  check_replicas_agree(world, catalogue.shapes, sums);
  return pieces;
}

/// Writes this rank's files. The rank that finishes last publishes the checkpoint. Ranks count
/// through the store, since this runs on a background thread, which must start no collective.
void write_part(const Path& folder, const Manifest& manifest, int64_t rank,
                const std::map<std::string, Piece>& pieces) {
  const auto unfinished = unfinished_folder(folder, manifest.info.step);
  write_pieces(unfinished, rank, manifest.id, pieces);
  if (rank == 0) {
    write_manifest(unfinished, manifest);
  }
  if (Job::get().store->add("saved/" + manifest.id, 1) == manifest.ranks) {
    publish(folder, manifest.info.step);
    if (!manifest.info.is_suspect) {
      prune(folder, manifest);
    }
  }
}

bool fits_in(const at::Tensor& values, at::ScalarType dtype) {
  const auto equal = [](const at::Tensor& first, const at::Tensor& second) {
    return (first.eq(second) | (first.ne(first) & second.ne(second))).all().item<bool>();
  };
  // Both comparisons are needed: the round trip misses a change of sign, and comparing as doubles
  // misses the last bits of a 64-bit integer.
  const auto converted = values.to(dtype);
  return equal(converted.to(values.scalar_type()), values) &&
         equal(converted.to(at::kComplexDouble), values.to(at::kComplexDouble));
}

void check_nothing_narrows(const CheckpointReader& reader, const StateDict& state) {
  for (const auto& [name, tensor] : state) {
    const auto region = local_region(tensor);
    const auto dtype = tensor.scalar_type();
    const auto saved = reader.dtype(name).value_or(dtype);
    TESSERA_CHECK(saved == dtype || fits_in(reader.read(name, region), dtype),
                  "cannot load {}: it was saved as {}, with values that {} cannot hold. Load it "
                  "into that dtype, or set CheckpointOptions::allows_narrowing.",
                  name, c10::toString(saved), c10::toString(dtype));
  }
}

}  // namespace

Checkpointer::Checkpointer(World world, Path folder, const CheckpointOptions& options)
    : world_(std::move(world)), folder_(std::move(folder)), options_(options) {
  TESSERA_CHECK(!folder_.empty(), "Checkpointer: the folder's path is empty.");
  TESSERA_CHECK(options.keep >= 0, "Checkpointer: keep must not be negative, but is {}.",
                options.keep);
  check_not_a_step(folder_);
  make_folder(folder_);
}

Checkpointer::~Checkpointer() noexcept(false) {
  if (std::uncaught_exceptions() == 0 && writing_.valid()) {
    TESSERA_CHECK(writing_.get().empty(), "the checkpoint was not saved: {}", writing_.get());
  }
}

void Checkpointer::save(const StateDict& state, const CheckpointInfo& info) {
  wait();
  const at::NoGradGuard no_grad;
  TESSERA_CHECK(info.step >= 0, "Checkpointer: the step must not be negative, but is {}.",
                info.step);
  auto all = state;
  all[kGeneratorName] = at::detail::getDefaultCPUGenerator().get_state();

  together(world_, "save a checkpoint", [&] { return fmt::format("step {}", info.step); });
  const auto id = new_id(world_);
  run_ = run_.empty() ? id : run_;
  const Catalogue catalogue(world_, all);
  const Manifest manifest{info, world_.size(), catalogue.shapes, id, run_, options_.keep};
  auto pieces = pieces_to_save(world_, all, catalogue, options_);
  on_first_rank(world_, "make a checkpoint's folder", [&] {
    check_place_for(manifest, folder_, loaded_step_);
    remove_unfinished(folder_);
    make_folder(unfinished_folder(folder_, info.step));
  });
  writing_ = std::async(std::launch::async, [folder = folder_, manifest, rank = world_.rank(),
                                             pieces = std::move(pieces)]() mutable {
    // Moved out of the lambda, or the future would keep these tensors until the next save.
    const auto own = std::move(pieces);
    return failure_of([&] { write_part(folder, manifest, rank, own); });
  });
  if (!options_.background) {
    wait();
  }
}

bool Checkpointer::has_failed() const {
  return writing_.valid() &&
         writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
         !writing_.get().empty();
}

void Checkpointer::wait() {
  if (!writing_.valid()) {
    return;
  }
  const std::string failure = std::exchange(writing_, {}).get();
  for (const auto& reported : everyone_in(world_).exchange("finish a checkpoint", failure)) {
    if (!reported.empty()) {
      // Every rank has stopped writing. On a full disk, the user needs that space back.
      on_first_rank(world_, "remove a failed checkpoint", [&] { remove_unfinished(folder_); });
      fail_everywhere("the checkpoint was not saved: " + reported);
    }
  }
}

std::optional<CheckpointInfo> Checkpointer::load(const StateDict& state) {
  wait();
  auto all = state;
  auto generator = at::detail::getDefaultCPUGenerator();
  all[kGeneratorName] = generator.get_state();
  const Path found = together(world_, "find the newest checkpoint", [&] {
    const auto step = newest_step(folder_);
    return step ? step_folder({}, *step).string() : "none";
  });
  if (found == "none") {
    return std::nullopt;
  }
  const auto newest = folder_ / found;
  const auto check_undamaged = [&](const std::function<void()>& read) {
    const auto damage = failure_of(read);
    TESSERA_CHECK(damage.empty(),
                  "the newest checkpoint is damaged: {}\nRestore it, or remove {} to go on from an "
                  "earlier one.",
                  damage, newest.string());
  };
  std::optional<CheckpointReader> reader;
  together(world_, "open a checkpoint", [&] {
    check_undamaged([&] { reader.emplace(newest); });
    return fmt::format("the save \"{}\"", reader->manifest().id);
  });
  // A checkpoint of format version 1 has no optimizer state for a parameter that was always frozen.
  std::erase_if(all, [&](const auto& entry) {
    return !reader->manifest().shapes.contains(entry.first) && is_blank(entry.second);
  });
  const Catalogue catalogue(world_, all);
  together(world_, "check a checkpoint", [&] {
    check_shapes(catalogue.shapes, reader->manifest().shapes, newest.string());
    std::map<std::string, Region> wanted;
    for (const auto& [name, tensor] : all) {
      wanted[name] = local_region(tensor);
    }
    check_undamaged([&] { reader->find(wanted, world_.rank()); });
    if (!options_.allows_narrowing) {
      check_nothing_narrows(*reader, all);
    }
    return std::string();
  });
  const auto& checked = reader.value();
  for (const auto& [name, tensor] : all) {
    if (checked.dtype(name) || !is_blank(tensor)) {
      overwrite(tensor, [&](const Region& region) { return checked.read(name, region); });
    }
  }
  generator.set_state(all[kGeneratorName]);
  run_ = checked.manifest().run;
  loaded_step_ = checked.manifest().info.step;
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
