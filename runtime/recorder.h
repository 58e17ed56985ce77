#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/runtime/support/collective.h>

namespace tessera {

namespace detail {
struct Recording;
}

struct CollectiveRecord {
  Collective kind;
  /// The mesh axes that it ran along, joined by "+".
  std::string axis;
  /// The size of the whole tensor that the group reduced, assembled or exchanged.
  int64_t bytes;
  /// The op or library function that needed it.
  std::string op;
  /// The dotted name of the innermost module that was running, if it is known.
  std::string module;
};

/// Records, on all threads, this rank's communication while it lives. Recorders may nest.
/// Barriers and the library's checks that ranks agree are left out.
class CollectiveRecorder {
 public:
  CollectiveRecorder();
  ~CollectiveRecorder();
  CollectiveRecorder(const CollectiveRecorder&) = delete;
  CollectiveRecorder& operator=(const CollectiveRecorder&) = delete;

  const std::vector<CollectiveRecord>& collectives() const { return collectives_; }
  /// How many collectives were of this kind, along `axis` if one is given.
  int64_t count(Collective kind, std::string_view axis = {}) const;
  /// The ops that had no rule, and so ran on gathered inputs.
  const std::vector<std::string>& fallbacks() const { return fallbacks_; }
  /// Those fallbacks, and all other communication that StrictMode would refuse, in words.
  const std::vector<std::string>& unplanned() const { return unplanned_; }
  void clear();

  /// A table with a line for each collective and each fallback.
  std::string to_string() const;

 private:
  friend struct detail::Recording;
  std::vector<CollectiveRecord> collectives_;
  std::vector<std::string> fallbacks_;
  std::vector<std::string> unplanned_;
};

}  // namespace tessera
