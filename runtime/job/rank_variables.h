#pragma once

#include <functional>
#include <optional>

#include <tessera/runtime/job/sockets.h>

namespace tessera::detail {

/// What a launcher has told this process.
struct RankVariables {
  int64_t rank = 0;
  int64_t size = 1;
  std::optional<int64_t> local_rank;
  std::optional<int64_t> local_size;
  std::optional<int64_t> node;
  Endpoint master;
  /// Whether the launcher serves the store. Otherwise rank 0 does.
  bool has_store = false;
  /// Differs between jobs, as far as the launcher says.
  std::string job;
};

/// A variable's value, or "" if it is not set.
using Variables = std::function<std::string(const char* name)>;

std::string environment_variable(const char* name);

/// Whether torchrun's variables, Open MPI's or Slurm's make this process a rank.
bool has_rank_variables(const Variables& variable = environment_variable);
/// Reads the first of those three sets that is there. Throws if it is incomplete or malformed.
RankVariables read_rank_variables(const Variables& variable = environment_variable);

}  // namespace tessera::detail
