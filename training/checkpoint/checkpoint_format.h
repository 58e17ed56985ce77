#pragma once

#include <tessera/plans/state_dict.h>
#include <tessera/runtime/io/safetensors.h>
#include <tessera/training/checkpoint.h>

// The files of one checkpoint, as docs/checkpoints.md describes them.
namespace tessera::detail {

/// LibTorch's default CPU generator, which the random values of distributed tensors follow too.
inline constexpr const char* kGeneratorName = "random.cpu_generator";

/// What one rank saves of one tensor.
struct Piece {
  Region region;
  /// Undefined for a blank tensor, whose zeros are not written.
  at::Tensor values;
};

struct Manifest {
  CheckpointInfo info;
  int64_t ranks = 0;
  Shapes shapes;
  /// A random id that every file of one save has. It and `run` are empty in format version 1.
  std::string id;
  /// The id of the run. A resumed run keeps that of the checkpoint that it loaded.
  std::string run;
  /// The checkpoint is kept while its run has fewer later ones than this, or for ever if it is
  /// zero.
  int64_t keep = 0;
};

Manifest read_manifest(const Path& folder);
void write_manifest(const Path& folder, const Manifest& manifest);
void write_pieces(const Path& folder, int64_t rank, const std::string& id,
                  const std::map<std::string, Piece>& pieces);
/// Whether nothing has been added to the checkpoint's folder.
bool has_only_its_files(const Path& folder, const Manifest& manifest);

/// Opens a checkpoint. Errors name the file and the tensor.
class CheckpointReader {
 public:
  explicit CheckpointReader(Path folder);

  const Manifest& manifest() const { return manifest_; }
  /// Finds the pieces that cover these regions, whose shapes the manifest must have, and checks
  /// them. It starts at the files of `likely_rank`, and opens no more than it needs.
  void find(const std::map<std::string, Region>& wanted, int64_t likely_rank);
  /// The saved dtype of the pieces that `find` has found. Nothing if there are none, or they are
  /// blank.
  std::optional<at::ScalarType> dtype(const std::string& name) const;
  /// The saved values of a region that `find` was given.
  at::Tensor read(const std::string& name, const Region& region) const;

 private:
  struct StoredPiece {
    Region region;
    /// Null for zeros.
    const SafetensorsFile* file;
  };
  /// What has been asked for of a tensor, and how many of those elements are yet to be found.
  using Missing = std::map<std::string, std::pair<Region, int64_t>>;

  void search_rank(int64_t rank, Missing& missing);

  Path folder_;
  Manifest manifest_;
  std::list<SafetensorsFile> files_;
  std::map<std::string, std::vector<StoredPiece>> pieces_;
};

}  // namespace tessera::detail
