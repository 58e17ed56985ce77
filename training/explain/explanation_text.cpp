#include <nlohmann/json.hpp>

#include <tessera/plans/extension.h>
#include <tessera/training/explain.h>

namespace tessera {
namespace {

std::string size_text(int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) {
    value /= 1024;
  }
  return fmt::format("{:.{}f} {}", value, unit == 0 ? 0 : 1, kUnits[unit]);
}

/// Adds up the rows whose cells are equal, in the order in which they first come.
class Tally {
 public:
  using Cells = std::vector<std::string>;

  void add(const Cells& cells, int64_t bytes) {
    const auto [place, is_new] = places_.try_emplace(cells, rows_.size());
    if (is_new) {
      rows_.push_back({cells});
    }
    ++rows_[place->second].count;
    rows_[place->second].bytes += bytes;
  }

  std::string text(const char* title, Cells heading) const {
    if (rows_.empty()) {
      return fmt::format("{}: none\n\n", title);
    }
    heading.insert(heading.end(), {"count", "size"});
    std::vector<Cells> lines{heading};
    for (const auto& [cells, count, bytes] : rows_) {
      auto& line = lines.emplace_back(cells);
      line.insert(line.end(), {std::to_string(count), bytes > 0 ? size_text(bytes) : ""});
    }
    std::vector<size_t> widths(heading.size());
    for (const auto& line : lines) {
      std::ranges::transform(line, widths, widths.begin(), [](const auto& cell, size_t width) {
        return std::max(cell.size(), width);
      });
    }
    auto table = fmt::format("{}\n", title);
    for (const auto& line : lines) {
      for (size_t column = 0; column < line.size(); ++column) {
        table += column + 2 < line.size() ? fmt::format("  {:<{}}", line[column], widths[column])
                                          : fmt::format("  {:>{}}", line[column], widths[column]);
      }
      table += '\n';
    }
    return table + '\n';
  }

 private:
  struct Row {
    Cells cells;
    int64_t count = 0;
    int64_t bytes = 0;
  };

  std::vector<Row> rows_;
  std::map<Cells, size_t> places_;
};

Tally tally_of(const std::vector<std::string>& texts) {
  Tally tally;
  for (const auto& text : texts) {
    tally.add({text}, 0);
  }
  return tally;
}

auto memory_rows(const Explanation::Memory& memory) {
  return std::array{std::pair("parameters", memory.parameters),
                    std::pair("gradients", memory.gradients),
                    std::pair("optimizer", memory.optimizer),
                    std::pair("activations", memory.activations), std::pair("peak", memory.peak)};
}

}  // namespace

std::string Explanation::table() const {
  Tally layouts;
  for (const auto& parameter : parameters) {
    layouts.add({detail::with_wildcards(parameter.name), parameter.layout}, parameter.local_bytes);
  }
  Tally by_module;
  Tally by_axis;
  for (const auto& record : collectives) {
    by_module.add(
        {detail::with_wildcards(record.module), record.op, record.axis, to_string(record.kind)},
        record.bytes);
    by_axis.add({record.axis, to_string(record.kind)}, record.bytes);
  }
  auto text = layouts.text("Parameters on this rank", {"name", "layout"}) +
              by_module.text("Collectives by module", {"module", "for", "axis", "kind"}) +
              by_axis.text("Collectives by axis", {"axis", "kind"}) +
              tally_of(fallbacks).text("Fallbacks", {"op"}) +
              tally_of(unplanned).text("Unplanned communication", {"cause"}) +
              "Memory on this rank\n";
  for (const auto& [name, bytes] : memory_rows(memory)) {
    text += fmt::format("  {:<12}{:>12}\n", name, size_text(bytes));
  }
  return text;
}

std::string Explanation::json() const {
  nlohmann::ordered_json all{{"parameters", nlohmann::json::array()},
                             {"collectives", nlohmann::json::array()},
                             {"fallbacks", fallbacks},
                             {"unplanned", unplanned}};
  for (const auto& [name, layout, bytes] : parameters) {
    all["parameters"].push_back({{"name", name}, {"layout", layout}, {"local_bytes", bytes}});
  }
  for (const auto& record : collectives) {
    all["collectives"].push_back({{"kind", to_string(record.kind)},
                                  {"axis", record.axis},
                                  {"bytes", record.bytes},
                                  {"op", record.op},
                                  {"module", record.module}});
  }
  for (const auto& [name, bytes] : memory_rows(memory)) {
    all["memory"][name] = bytes;
  }
  return all.dump(1) + "\n";
}

}  // namespace tessera
