#include <tessera/models/exported/formula.h>
#include <tessera/models/exported/program.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail::pt2 {
namespace {

/// The value of each symbol, and the input that gave it.
using SymbolValues = std::map<std::string, std::pair<int64_t, std::string>>;

/// Empty if the size fits. A symbol that has no value yet gets the one that makes it fit.
std::string misfit(const Program& program, const Port& input, const Extent& extent, int64_t size,
                   SymbolValues& symbols) {
  if (extent.formula.empty()) {
    return size == extent.example
               ? ""
               : fmt::format("the export fixes it at {}. Export it with dynamic_shapes",
                             extent.example);
  }
  std::string symbol;
  const auto value_with = [&](int64_t guess) {
    const FormulaNames names{.symbol = [&](const std::string& name) {
      symbol = name;
      return symbols.contains(name) ? symbols.at(name).first : guess;
    }};
    return evaluate_formula(extent.formula, names);
  };
  // A dynamic size is linear in one symbol, so two points give the symbol.
  const int64_t start = value_with(0).value_or(0);
  if (symbols.contains(symbol)) {
    return size == start ? ""
                         : fmt::format("it must be {} to fit {}", start, symbols.at(symbol).second);
  }
  const int64_t slope = apply_to_integers("-", value_with(1).value_or(0), start).value_or(0);
  const int64_t value =
      apply_to_integers("//", apply_to_integers("-", size, start).value_or(0), slope).value_or(0);
  if (value_with(value) != size) {
    return fmt::format("the export allows only {} plus a multiple of {}", start, slope);
  }
  if (const auto range = program.ranges.find(symbol); range != program.ranges.end()) {
    if (const auto [least, most] = range->second; value < least || value > most) {
      return fmt::format("the export allows {} at {}",
                         value_with(value < least ? least : most).value_or(0),
                         value < least ? "least" : "most");
    }
  }
  symbols[symbol] = {value, input.name};
  return "";
}

bool is_same_kind(at::ScalarType given, at::ScalarType exported) {
  return given == exported || (at::isFloatingType(given) && at::isFloatingType(exported));
}

}  // namespace

void check_inputs(const Program& program, const std::vector<at::Tensor>& inputs) {
  const auto& model = program.modules[0].type;
  std::vector<std::string> names;
  std::ranges::transform(program.inputs, std::back_inserter(names), &Port::name);
  TESSERA_CHECK(inputs.size() == names.size() && std::ranges::all_of(inputs, &at::Tensor::defined),
                "{} takes the tensors ({}), but got {}.", model, fmt::join(names, ", "),
                std::ranges::count_if(inputs, &at::Tensor::defined));
  SymbolValues symbols;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const auto& port = program.inputs[index];
    const auto& input = inputs[index];
    TESSERA_CHECK(
        input.dim() == std::ssize(port.sizes) && is_same_kind(input.scalar_type(), port.dtype),
        "{}: {} must be {} with {} dims, but is {} of shape {}.", model, port.name,
        c10::toString(port.dtype), port.sizes.size(), c10::toString(input.scalar_type()),
        input.sizes().vec());
    for (int64_t dim = 0; dim < input.dim(); ++dim) {
      const auto problem = misfit(program, port, port.sizes[dim], input.size(dim), symbols);
      TESSERA_CHECK(problem.empty(), "{}: dim {} of {} has the size {} in the shape {}, but {}.",
                    model, dim, port.name, input.size(dim), input.sizes().vec(), problem);
    }
  }
  const FormulaNames sizes{.input_size = [&](const std::string& name, int64_t dim) {
    const size_t index = std::ranges::find(names, name) - names.begin();
    return index < inputs.size() && dim >= 0 && dim < inputs[index].dim()
               ? std::optional(inputs[index].size(dim))
               : std::nullopt;
  }};
  for (const auto& guard : program.guards) {
    TESSERA_CHECK(evaluate_formula(guard, sizes) != 0,
                  "{}: the shapes of the inputs break the export's condition {:.300}.", model,
                  guard);
  }
}

}  // namespace tessera::detail::pt2
