#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/pipeline/state_changes.h>
#include <tessera/plans/recompute/module_snapshot.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {
namespace {

/// A report is `rewritten_`, and then a bit for each entry: whether a buffer has been written, or
/// whether a parameter is trained. The history of each parameter that several meshes hold follows.
constexpr size_t kBitsInNumber = 63;

bool bit_of(std::span<const int64_t> report, size_t entry) {
  return (report[1 + entry / kBitsInNumber] >> (entry % kBitsInNumber) & 1) != 0;
}

size_t first_history(const Holdings& holdings) {
  return 2 + holdings.entries().size() / kBitsInNumber;
}

bool has_several_holders(const Holdings::Entry& entry) {
  return entry.is_parameter && entry.holders.size() > 1;
}

uint64_t whole_fingerprint(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  return fingerprint(full_tensor(tensor));
}

std::string_view module_of(std::string_view name) {
  return name.substr(0, name.rfind('.') + 1);
}

void compare_holders(const Holdings::Entry& entry, const Mailbox& mailbox) {
  const bool is_held = entry.holders.contains(mailbox.own());
  const auto all =
      everyone_in(mailbox.mesh().world())
          .share({is_held ? static_cast<int64_t>(whole_fingerprint(entry.tensor)) : 0});
  const auto rank_of = [&](size_t mesh) { return grid_of(mailbox.meshes()[mesh]).ranks[0]; };
  const int64_t first = rank_of(*entry.holders.begin());
  for (const size_t holder : entry.holders) {
    TESSERA_CHECK(all[rank_of(holder)] == all[first],
                  "Pipeline: the step has written the buffer {}, and on rank {} it now differs "
                  "from that on rank {}. Use one pipeline, and name the buffer in just the segment "
                  "that writes it.",
                  entry.name, rank_of(holder), first);
  }
}

}  // namespace

StateChanges::StateChanges(const Holdings& holdings) : holdings_(holdings) {
  for (size_t index = 0; index < holdings.entries().size(); ++index) {
    if (const auto& entry = holdings.entries()[index];
        !entry.is_parameter && holdings.holds(entry) && !skips_values) {
      buffers_.push_back({index, version_of(entry.tensor)});
    }
  }
}

void StateChanges::note_pass(int64_t micro_batch) {
  for (auto& [entry, version, values] : buffers_) {
    const auto& tensor = holdings_.entries()[entry].tensor;
    if (std::exchange(version, version_of(tensor)) == version_of(tensor)) {
      continue;
    }
    // Reading a buffer on a GPU would make the host wait, so any second write to one counts.
    const uint64_t now = tensor.is_cpu() ? whole_fingerprint(tensor) : version;
    if (std::exchange(values, now) != now && micro_batch > 0) {
      rewritten_ = static_cast<int64_t>(entry);
    }
  }
}

Sizes StateChanges::report() const {
  const auto& entries = holdings_.entries();
  Sizes report(first_history(holdings_));
  report[0] = rewritten_;
  const auto set = [&](size_t entry, bool bit) {
    report[1 + entry / kBitsInNumber] |= (bit ? int64_t{1} : 0) << (entry % kBitsInNumber);
  };
  for (size_t entry = 0; entry < entries.size(); ++entry) {
    set(entry, entries[entry].is_parameter && entries[entry].tensor.requires_grad());
  }
  for (const auto& buffer : buffers_) {
    set(buffer.entry, buffer.values.has_value());
  }
  for (const auto& entry : entries) {
    if (has_several_holders(entry)) {
      const auto* state = state_of(entry.tensor);
      report.push_back(state != nullptr && state->parameter
                           ? static_cast<int64_t>(state->parameter->history)
                           : 0);
    }
  }
  return report;
}

void StateChanges::check(const std::vector<std::span<const int64_t>>& reports,
                         const Mailbox& mailbox) const {
  const auto& entries = holdings_.entries();
  for (const auto report : reports) {
    TESSERA_CHECK(
        report[0] < 0,
        "Pipeline: each micro-batch changes the buffer {}, which one process would change "
        "once in a step. Use one micro-batch, or update the buffer outside the model.",
        entries[report[0]].name);
  }
  // Batch norm writes its statistics without raising their versions. So a write to its
  // "num_batches_tracked" counts as a write to all buffers of that module.
  std::set<std::string_view> writing_modules;
  for (size_t index = 0, history = first_history(holdings_); index < entries.size(); ++index) {
    const auto& entry = entries[index];
    if (has_several_holders(entry)) {
      const auto differs = [&, place = history++](size_t holder) {
        return reports[holder][place] != reports[*entry.holders.begin()][place];
      };
      TESSERA_CHECK(
          std::ranges::none_of(entry.holders, differs),
          "Pipeline: what has been done to {} differs between the meshes that hold it. Give "
          "every rank the same rates, and make each write to a parameter on all of them.",
          entry.name);
    }
    const auto bits = std::ranges::count_if(
        entry.holders, [&](size_t holder) { return bit_of(reports[holder], index); });
    TESSERA_CHECK(!entry.is_parameter || bits == 0 || bits == std::ssize(entry.holders),
                  "Pipeline: requires_grad of {} differs between the meshes that hold it. The same "
                  "parameters must be frozen on every rank.",
                  entry.name);
    if (!entry.is_parameter && bits > 0) {
      if (entry.holders.size() > 1) {
        compare_holders(entry, mailbox);
      }
      holdings_.release(entry);
      if (entry.name.ends_with("num_batches_tracked")) {
        writing_modules.insert(module_of(entry.name));
      }
    }
  }
  for (const auto& entry : entries) {
    if (!entry.is_parameter && writing_modules.contains(module_of(entry.name))) {
      holdings_.release(entry);
    }
  }
}

}  // namespace tessera::detail
