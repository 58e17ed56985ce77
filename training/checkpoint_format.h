#pragma once

#include <tessera/dtensor/io/safetensors.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/plans/state_dict.h>
#include <tessera/training/checkpoint.h>

// The files of one checkpoint, as docs/checkpoints.md describes them.
namespace tessera::detail {

/// What one rank saves of one tensor.
struct Piece {
  Region region;
  at::Tensor values;
};

struct Manifest {
  CheckpointInfo info;
  int64_t ranks = 0;
  RandomState random;
  Shapes shapes;
};

void write_manifest(const Path& folder, const Manifest& manifest);
void write_pieces(const Path& folder, int64_t rank, const std::map<std::string, Piece>& pieces);

/// Opens a checkpoint and checks its structure. Errors name the file and the tensor.
class CheckpointReader {
 public:
  explicit CheckpointReader(Path folder);

  const Manifest& manifest() const { return manifest_; }
  /// Checks that the pieces that overlap `region` cover it and match their checksums.
  void verify(const std::string& name, const Region& region) const;
  at::Tensor read(const std::string& name, const Region& region) const;

 private:
  struct StoredPiece {
    Region region;
    std::string checksum;
    Path path;
    const SafetensorsFile* file;
  };

  void add_rank(int64_t rank);

  Path folder_;
  Manifest manifest_;
  std::list<SafetensorsFile> files_;
  std::map<std::string, std::vector<StoredPiece>> pieces_;
};

}  // namespace tessera::detail
