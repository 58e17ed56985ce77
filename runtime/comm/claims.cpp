#include <unordered_map>

#include <tessera/runtime/comm/claims.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// The claims that one place in the program has made since the last comparison along an axis.
struct Tally {
  int64_t count = 0;
  uint64_t hash = 0;
};

struct Site {
  uint64_t key;
  Claim::Kind kind;
  bool is_made_by_all;
  std::string name;
  /// One for each axis of the grid.
  std::vector<Tally> tallies;
};

/// This thread's claims on one grid. It does not hold the grid, which would keep its World alive.
struct Ledger {
  explicit Ledger(const Grid& grid) : sizes(grid.sizes), ranks(grid.ranks), pending(grid.ndim()) {}

  /// The axes along which `members` lie, or none if they are no slice of the grid.
  AxisMask axes_spanned_by(const Ranks& members) {
    const auto [known, is_new] = spans.try_emplace(members, 0);
    if (!is_new) {
      return known->second;
    }
    const auto place_of = [&](int64_t rank) {
      return std::ranges::find(ranks, rank) - ranks.begin();
    };
    AxisMask axes = 0;
    for (const int64_t member : members) {
      int64_t place = place_of(member);
      int64_t first = place_of(members[0]);
      if (place == std::ssize(ranks)) {
        return 0;
      }
      for (size_t axis = sizes.size(); axis-- > 0; place /= sizes[axis], first /= sizes[axis]) {
        axes |= place % sizes[axis] != first % sizes[axis] ? axis_bit(axis) : 0;
      }
    }
    int64_t slice = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      slice *= has_axis(axes, axis) ? sizes[axis] : 1;
    }
    return known->second = slice == std::ssize(members) ? axes : 0;
  }

  void drop_pending() {
    for (size_t axis = 0; axis < pending.size(); ++axis) {
      for (auto* site : std::exchange(pending[axis], {})) {
        site->tallies[axis] = {};
      }
    }
  }

  Sizes sizes;
  Ranks ranks;
  std::unordered_map<uint64_t, Site> sites;
  /// For each axis, the sites with a tally, in the order of their first claims.
  std::vector<std::vector<Site*>> pending;
  AxisMask to_settle = 0;
  std::map<Ranks, AxisMask> spans;
};

/// By the id of the grid.
thread_local std::map<uint64_t, Ledger> ledgers;

Ledger& ledger_of(const Grid& grid) {
  return ledgers.try_emplace(grid.id, grid).first->second;
}

/// The columns of a row of CarriedClaims.
enum Column : uint8_t { kSite, kAxis, kIsMadeByAll, kCount, kHash, kColumns };

using Row = std::span<const int64_t>;
using RowKey = std::pair<int64_t, int64_t>;

RowKey key_of(Row row) {
  return {row[kSite], row[kAxis]};
}

std::string describe_falsehood(const Site& site, bool counts_differ, const std::string& some,
                               int64_t other) {
  if (counts_differ) {
    return fmt::format(
        "{}: the steps of {} differ from those of rank {}, which ran this another number of times. "
        "Every rank must run the same ops on parameters and shards, in the same train or eval "
        "mode, and "
        "the same zero_grad and backward pass.",
        site.name, some, other);
  }
  const auto differs = [&](std::string_view what, std::string_view advice) {
    return fmt::format("{}: {} on {} differs from that on rank {}. {}", site.name, what, some,
                       other, advice);
  };
  switch (site.kind) {
    case Claim::Kind::PlainTensor:
      return differs(
          "a plain tensor",
          "A plain tensor must be the same on every rank. Give each rank the whole batch, from a "
          "sampler and a seed that do not depend on the rank, and split it with shard_batch. Or "
          "declare each rank's part with from_local.");
    case Claim::Kind::Numbers:
      return differs(
          "a number",
          "Give every rank the same rates, factors and indices. A loss over a sharded "
          "batch is the whole batch's already, so do not scale it by a rank's own count.");
    case Claim::Kind::Generator:
      return differs("the seed or the state of LibTorch's default generator", kGeneratorAdvice);
    case Claim::Kind::Frozen:
      return differs("requires_grad", "The same parameters must be frozen on every rank.");
    default:
      return differs("what was written to the local part",
                     "Ranks that hold the same elements must write the same values.");
  }
}

/// Throws on every member. Only ranks that have made a claim know its name, so one of them writes
/// the message for all.
[[noreturn]] void fail_on_site(Group& group, uint64_t key, bool counts_differ,
                               const Ranks& different, int64_t reference) {
  std::string own;
  for (auto& [id, ledger] : ledgers) {
    if (const auto found = ledger.sites.find(key); found != ledger.sites.end()) {
      own = describe_falsehood(found->second, counts_differ, name_ranks(different), reference);
    }
    // A program that catches the error must not meet it again along another axis.
    ledger.drop_pending();
  }
  fail("{}", std::ranges::max(group.exchange("name what differs between ranks", own)));
}

}  // namespace

bool compares_ranks(const Grid& grid) {
  return grid.ranks.size() > 1 && grid.has_this_rank() && !is_dry_run(grid.world);
}

void add_claim(const Grid& grid, const Claim& claim) {
  uint64_t key =
      mix(grid.id, 2 * static_cast<uint64_t>(claim.kind) + (claim.is_made_by_all ? 1 : 0));
  key = mix_bytes(mix_bytes(key, claim.subject), claim.module);
  // Ranks at different coordinates of the other axes need not agree, so they get different keys.
  for (size_t axis = 0; axis < grid.ndim(); ++axis) {
    key = has_axis(claim.axes, axis) ? key : mix(key, grid.coordinates()[axis]);
  }
  auto& ledger = ledger_of(grid);
  const auto [entry, is_new] = ledger.sites.try_emplace(key);
  auto& site = entry->second;
  if (is_new) {
    site = {key, claim.kind, claim.is_made_by_all,
            fmt::format("{}{}{}", claim.subject, claim.module.empty() ? "" : " in ", claim.module),
            std::vector<Tally>(grid.ndim())};
  }
  for (size_t axis = 0; axis < grid.ndim(); ++axis) {
    if (grid.sizes[axis] > 1 && has_axis(claim.axes, axis)) {
      auto& tally = site.tallies[axis];
      if (tally.count++ == 0) {
        ledger.pending[axis].push_back(&site);
      }
      tally.hash = mix(tally.hash, claim.value);
    }
  }
}

void require_settling(const Grid& grid, AxisMask axes) {
  for (size_t axis = 0; axis < grid.ndim(); ++axis) {
    if (grid.sizes[axis] > 1 && has_axis(axes, axis)) {
      ledger_of(grid).to_settle |= axis_bit(axis);
    }
  }
}

void settle_claims(const Grid& grid) {
  if (const AxisMask axes = ledger_of(grid).to_settle; axes != 0) {
    const ScopedValue<std::string_view> op(Recording::op, "the comparison of ranks");
    grid.line(axes).group->share({0});
  }
}

CarriedClaims::CarriedClaims(const Ranks& ranks) {
  for (auto& [id, ledger] : ledgers) {
    if (ledger.to_settle == 0 && std::ranges::all_of(ledger.pending, &std::vector<Site*>::empty)) {
      continue;
    }
    const AxisMask axes = ledger.axes_spanned_by(ranks);
    ledger.to_settle &= ~axes;
    for (size_t axis = 0; axis < ledger.pending.size(); ++axis) {
      if (!has_axis(axes, axis)) {
        continue;
      }
      for (auto* site : ledger.pending[axis]) {
        const auto [count, hash] = std::exchange(site->tallies[axis], {});
        rows_.insert(rows_.end(),
                     {static_cast<int64_t>(site->key), static_cast<int64_t>(axis),
                      site->is_made_by_all ? 1 : 0, count, static_cast<int64_t>(hash)});
        hash_ += mix(mix(site->key, axis), hash);
      }
      ledger.pending[axis].clear();
    }
  }
}

void CarriedClaims::compare(Group& group) const {
  const auto lengths = group.share({std::ssize(rows_)});
  auto padded = rows_;
  padded.resize(std::ranges::max(lengths)[0]);
  const auto all = group.share(padded);

  // For each site, its row on each member. Sites keep their order, so the first cause is named.
  std::vector<RowKey> order;
  std::map<RowKey, std::vector<Row>> rows;
  for (int64_t member = 0; member < group.size(); ++member) {
    for (int64_t start = 0; start < lengths[member][0]; start += kColumns) {
      const Row row = Row(all[member]).subspan(start, kColumns);
      const auto [entry, is_new] = rows.try_emplace(key_of(row), group.size());
      entry->second[member] = row;
      if (is_new) {
        order.push_back(key_of(row));
      }
    }
  }
  for (const auto& key : order) {
    const auto& by_member = rows[key];
    // Hashes are comparable only between members that made the claim equally often. Each member is
    // compared with the first that has its count.
    std::map<int64_t, int64_t> first_with_count;
    std::map<int64_t, Ranks> dissenters;
    Ranks miscounted;
    const int64_t leader = std::ranges::find_if_not(by_member, &Row::empty) - by_member.begin();
    for (int64_t member = 0; member < group.size(); ++member) {
      const Row row = by_member[member];
      if (row.empty() || row[kCount] != by_member[leader][kCount]) {
        miscounted.push_back(group.ranks()[member]);
      }
      if (!row.empty()) {
        const int64_t first = first_with_count.try_emplace(row[kCount], member).first->second;
        if (row[kHash] != by_member[first][kHash]) {
          dissenters[group.ranks()[first]].push_back(group.ranks()[member]);
        }
      }
    }
    if (!dissenters.empty()) {
      const auto& [reference, different] = *dissenters.begin();
      fail_on_site(group, key.first, /*counts_differ=*/false, different, reference);
    }
    if (!miscounted.empty() && by_member[leader][kIsMadeByAll] != 0) {
      fail_on_site(group, key.first, /*counts_differ=*/true, miscounted, group.ranks()[leader]);
    }
  }
}

}  // namespace tessera::detail
