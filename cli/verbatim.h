#pragma once

#include <CLI/CLI.hpp>

// CLI11 takes a value in square brackets for a list, and "[[aa]]" for an escaped "[a]", and this
// cannot be turned off. A user's text must stay as it is. So a word that ends in a bracket gets a
// zero byte after it, which no argument can have, and loses it once CLI11 has split the values.
namespace tessera::cli {

inline std::string shielded(const std::string& word) {
  return word.ends_with(']') ? word + '\0' : word;
}

inline std::string unshielded(std::string word) {
  if (word.ends_with(std::string_view("]\0", 2))) {
    word.pop_back();
  }
  return word;
}

/// Parses the command line. Any value that is added to a flag later must be `shielded` too.
inline void parse_verbatim(CLI::App& app, int count, char** arguments) {
  for (auto* command : app.get_subcommands([](CLI::App* /*any*/) { return true; })) {
    for (auto* option : command->get_options()) {
      if (option->get_expected_max() > 0) {
        option->transform(unshielded);
      }
    }
  }
  std::vector<std::string> last_first;
  for (int index = count - 1; index > 0; --index) {
    last_first.push_back(shielded(arguments[index]));
  }
  app.parse(last_first);
}

}  // namespace tessera::cli
