#include <tessera/plans/infer/pairs.h>

namespace tessera::detail {
namespace {

/// The bytes that the fullest rank holds of the weights of both flows, under the first.
double bytes_under(const ModuleTrace& trace, const Flow& flow, const Flow& other, int64_t degree) {
  int64_t bytes = 0;
  for (const auto& [id, shard] : flow.shardings) {
    bytes += largest_shard_bytes(trace.values[id], shard, degree);
  }
  for (const auto& [id, shard] : other.shardings) {
    bytes += flow.shardings.contains(id) ? 0 : trace.values[id].bytes();
  }
  return static_cast<double>(bytes);
}

/// Tries units from the smallest up. The first that shards all operands is the size of a head, or
/// of a group of heads that share their keys.
std::optional<Flow> best_flow_into(const ModuleTrace& trace, OpId row, int64_t degree,
                                   const Shardings& taken) {
  const auto& use = trace.ops[row].use.value();
  const int64_t width = trace.values[use.input].sizes[use.input_dim];
  std::optional<Flow> sharing;
  for (int64_t unit = 1; 2 * unit <= width; ++unit) {
    if (width % unit != 0) {
      continue;
    }
    auto flow = flow_into(trace, row, unit, taken);
    if (flow.verdict == Flow::Verdict::Taken) {
      break;
    }
    if (flow.verdict == Flow::Verdict::Blocked) {
      continue;
    }
    if (flow.has_shared_operand) {
      if (!sharing) {
        sharing = std::move(flow);
      }
      continue;
    }
    if (!sharing || width / unit >= degree) {
      return flow;
    }
    // With fewer groups than ranks, either some ranks idle or all hold the keys and values whole.
    // The second way must save more if it also takes more collectives.
    const double margin = sharing->gathers_gradient ? 1.25 : 1;
    const bool shares = margin * bytes_under(trace, *sharing, flow, degree) <
                        bytes_under(trace, flow, *sharing, degree);
    return shares ? std::move(sharing) : std::move(flow);
  }
  return sharing;
}

}  // namespace

std::vector<Flow> find_pairs(const ModuleTrace& trace, int64_t degree) {
  std::vector<Flow> pairs;
  Shardings taken;
  // A pair communicates its input and its output, so those that are widest inside go first. In a
  // chain of layers, that decides which two are paired.
  for (const bool needs_wide_input : {true, false}) {
    for (OpId id = 0; id < trace.ops.size(); ++id) {
      const auto& use = trace.ops[id].use;
      if (!use || use->is_lookup || taken.contains(use->parameter) ||
          !trace.values[use->input].has_gradient) {
        continue;
      }
      const auto& sizes = trace.values[use->parameter].sizes;
      if (needs_wide_input != (sizes[use->row_dim] >= sizes[use->column_dim])) {
        continue;
      }
      if (auto flow = best_flow_into(trace, id, degree, taken)) {
        taken.insert(flow->shardings.begin(), flow->shardings.end());
        pairs.push_back(std::move(*flow));
      }
    }
  }
  return pairs;
}

int64_t largest_shard_bytes(const TracedValue& parameter, const Shard& shard, int64_t degree) {
  const int64_t size = parameter.sizes[shard.dim];
  const int64_t held = count(Owners::chunked(size, degree, shard.options).held_by(0));
  return size > 0 ? parameter.bytes() / size * held : 0;
}

}  // namespace tessera::detail
