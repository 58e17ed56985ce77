#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace tessera {

/// What the ranks of each mesh of one pipeline do in a step, in order. Stage s runs on mesh
/// s % meshes. A send never waits, so an action waits only for its input.
struct Schedule {
  struct Action {
    enum class Kind : uint8_t { Forward, Backward };

    Kind kind;
    int64_t stage;
    int64_t micro_batch;
  };

  /// Throws unless each pass runs once, on its own mesh, and no mesh waits for ever.
  void check() const;
  /// The share of a step that meshes spend waiting, if backward takes twice as long as forward.
  double idle_share() const;
  /// A line for each mesh, with time running to the right, and then the idle share.
  std::string timeline() const;

  int64_t stages = 1;
  int64_t micro_batches = 1;
  /// A list for each mesh.
  std::vector<std::vector<Action>> actions;
};

/// `stages` is a multiple of `meshes`.
using Scheduler = std::function<Schedule(int64_t meshes, int64_t stages, int64_t micro_batches)>;

/// All forward passes, and then all backward passes.
Schedule gpipe(int64_t meshes, int64_t stages, int64_t micro_batches);

/// After a warm-up, one forward pass and one backward pass in turn, so that a stage holds at most
/// `meshes` micro-batches. With more stages than meshes it is interleaved, which waits less and
/// holds more.
Schedule one_f_one_b(int64_t meshes, int64_t stages, int64_t micro_batches);

}  // namespace tessera
