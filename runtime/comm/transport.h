#pragma once

#include <tessera/runtime/comm/backend.h>
#include <tessera/runtime/world.h>

namespace tessera::detail {

/// How a world reaches its other ranks.
class Transport {
 public:
  virtual ~Transport() = default;

  /// False if the other ranks do not exist, so that there is nothing to compare with them.
  virtual bool has_peers() const = 0;
  /// A group's backend for CPU tensors. Every member must call it.
  virtual std::unique_ptr<Backend> connect(const Membership& members, BackendKind kind) const = 0;
  /// Gives `text` and returns every member's. `number` counts the group's exchanges, and errors
  /// show `purpose`.
  virtual std::vector<std::string> exchange(const Membership& members, int64_t number,
                                            std::string_view purpose,
                                            const std::string& text) const = 0;
};

/// Reaches the processes of this job.
const Transport& job_transport();
/// For a dry run: it moves no tensors, and every other rank seems to say what this one says.
const Transport& rehearsing_transport();

}  // namespace tessera::detail
