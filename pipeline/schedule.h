#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace tessera {

/// The actions that each mesh of one pipeline runs in a step, in order. An action waits only for
/// its inputs, so any order that respects these dependencies is valid.
struct Schedule {
  struct Action {
    /// Backward may be split in two. BackwardInput gives the gradients that the stage before is
    /// waiting for, and BackwardWeight gives those of the parameters, at any later time.
    enum class Kind : uint8_t { Forward, Backward, BackwardInput, BackwardWeight };

    Kind kind;
    int64_t stage;
    int64_t micro_batch;
  };

  /// The mesh that runs `stage`.
  int64_t mesh_of(int64_t stage) const;
  /// Throws unless each action runs once, on its own mesh, and no mesh waits for ever.
  void check() const;
  /// The share of a step that meshes spend waiting, if backward takes twice as long as forward,
  /// and its halves take equally long.
  double idle_share() const;
  /// A line for each mesh, with time running to the right, and then the idle share.
  std::string timeline() const;

  int64_t stages = 1;
  int64_t micro_batches = 1;
  /// A list for each mesh.
  std::vector<std::vector<Action>> actions;
  /// The mesh of each stage, such as {0, 1, 1, 0} for a V. If it is empty, the stages are dealt to
  /// the meshes in turn.
  std::vector<int64_t> placement;
  /// What each stage does with each micro-batch, once. Forward alone makes a schedule that
  /// cannot train. The two halves of backward may stand in place of Backward.
  std::vector<Action::Kind> kinds{Action::Kind::Forward, Action::Kind::Backward};
};

/// `stages` is a multiple of `meshes`. A Pipeline calls it when it is made, to learn the placement,
/// and then for each step. The placement must not depend on `micro_batches`.
using Scheduler = std::function<Schedule(int64_t meshes, int64_t stages, int64_t micro_batches)>;

/// All forward passes, and then all backward passes.
Schedule gpipe(int64_t meshes, int64_t stages, int64_t micro_batches);

/// After a warm-up, one forward pass and one backward pass in turn, so that a stage holds at most
/// `meshes` micro-batches. With more stages than meshes it is interleaved, which waits less and
/// holds more.
Schedule one_f_one_b(int64_t meshes, int64_t stages, int64_t micro_batches);

/// ZB1P: the order of `one_f_one_b`, with backward split. The weight halves fill the time that a
/// mesh would spend waiting. No mesh holds more micro-batches than the first does under 1F1B.
Schedule zero_bubble(int64_t meshes, int64_t stages, int64_t micro_batches);

/// ZB-V: the same for two stages on each mesh, which go out along the meshes and back. With
/// `stages - 1` micro-batches or more, no mesh waits between its first action and its last.
Schedule zero_bubble_v(int64_t meshes, int64_t stages, int64_t micro_batches);

}  // namespace tessera
