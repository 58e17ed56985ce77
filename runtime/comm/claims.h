#pragma once

#include <tessera/runtime/comm/grid.h>

// A claim says that some value, such as a plain operand or a seed, is the same on all ranks of a
// grid. A thread's claims wait for its next collective, whose header carries one hash of them. Only
// if those hashes differ do the ranks exchange the claims themselves, to name the one that is
// false.
namespace tessera::detail {

struct Claim {
  enum class Kind : uint8_t { PlainTensor, Numbers, Generator, Frozen, Replicas };

  Kind kind;
  /// A hash of what must be equal.
  uint64_t value;
  /// Where the claim arose, for the error: an op or a parameter, and its module.
  std::string_view subject;
  std::string_view module;
  /// Whether it is an error if only some ranks make the claim. Otherwise one rank may, for
  /// example, do arithmetic on a loss for its log.
  bool is_made_by_all = false;
  /// The axes along which the ranks must agree.
  AxisMask axes = ~AxisMask{0};
};

inline constexpr std::string_view kGeneratorAdvice =
    "Give every rank the same seed, and give what a rank draws for itself, such as augmentation, "
    "an at::Generator of its own.";

/// False if there is nobody to compare with: on one rank, outside the grid, or in a dry run.
bool compares_ranks(const Grid& grid);
void add_claim(const Grid& grid, const Claim& claim);

/// Notes that `settle_claims` has to compare along `axes`, unless a collective does so before.
void require_settling(const Grid& grid, AxisMask axes = ~AxisMask{0});
/// Runs one small collective, if `require_settling` has asked for one. Every rank must call it.
void settle_claims(const Grid& grid);

/// The claims that one collective carries.
class CarriedClaims {
 public:
  /// Takes this thread's pending claims along the axes that a group of these ranks spans.
  explicit CarriedClaims(const Ranks& ranks);

  uint64_t hash() const { return hash_; }
  /// For a collective in which the hashes differed. Throws on every member if a claim is false.
  void compare(Group& group) const;

 private:
  /// One row for each claiming place in the program and each axis. See `Column` in claims.cpp.
  std::vector<int64_t> rows_;
  uint64_t hash_ = 0;
};

}  // namespace tessera::detail
