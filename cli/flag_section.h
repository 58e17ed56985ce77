#pragma once

#include <pwd.h>
#include <unistd.h>

#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>

#include "config_file.h"
#include "train_flags.h"
#include "verbatim.h"

// The kinds of flags, and how each is checked.
namespace tessera::cli {

inline constexpr int64_t kLargestCount = int64_t{1} << 40;
inline constexpr int64_t kLargestDegree = 1 << 16;

inline CLI::Validator between(double least, double most, bool whole) {
  return {[=](std::string& text) -> std::string {
            double value = NAN;
            // CLI11 would skip a decimal comma, and read 0,001 as 1.
            if (text.find(',') == std::string::npos && CLI::detail::lexical_cast(text, value) &&
                value >= least && value <= most && (!whole || value == std::floor(value))) {
              // CLI11 would read a leading zero as octal.
              text = whole ? fmt::format("{:.0f}", value) : text;
              return "";
            }
            return fmt::format("must be a {}number of at least {}{}, not \"{}\"",
                               whole ? "whole " : "", least,
                               value > most ? fmt::format(" and at most {}", most) : "", text);
          },
          ""};
}

template <typename Value>
bool is_counts(const nlohmann::json& value) {
  if constexpr (std::is_integral_v<Value>) {
    return value.is_number_unsigned() && value <= kLargestDegree * kLargestDegree / 4;
  } else {
    return value.is_array() && !value.empty() &&
           std::ranges::all_of(value, is_counts<typename Value::value_type>);
  }
}

/// Throws for a $NAME or ${NAME} that no shell has expanded, unless a file really has that name.
inline void check_has_no_variable(const std::string& text, const char* flag) {
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at + 1)) {
    const auto next = static_cast<unsigned char>(text[at + 1]);
    TESSERA_CHECK((std::isalpha(next) == 0 && next != '_' && next != '{') ||
                      std::filesystem::exists(text.substr(0, text.find('/', at))),
                  "{}: the variable in {} is not expanded. Write the path out, or start it with ~.",
                  flag, text);
  }
}

/// Expands a leading ~ or ~user, which no shell does in a config or after an equals sign.
inline std::filesystem::path to_path(const std::string& text, const char* flag) {
  // An empty path most often comes from a shell variable that was not set.
  TESSERA_CHECK(!text.empty(), "{}: the path is empty.", flag);
  TESSERA_CHECK(text.find('\0') == std::string::npos, "{}: the path has a zero byte.", flag);
  // CLI11 takes the next word for the path, even if it is a flag.
  TESSERA_CHECK(!text.starts_with('-'),
                "{0} needs a path, but is followed by {1}. For a file of that name, write ./{1}",
                flag, text);
  check_has_no_variable(text, flag);
  if (!text.starts_with('~')) {
    return text;
  }
  const size_t end = std::min(text.find('/'), text.size());
  const auto user = text.substr(1, end - 1);
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  const char* home = user.empty() ? std::getenv("HOME") : nullptr;
  if (home == nullptr || *home == '\0') {
    home = account != nullptr ? account->pw_dir : nullptr;
  }
  return home != nullptr ? home + text.substr(end) : text;
}

/// A config's value as words of the command line. Throws unless it has the flag's type.
inline std::vector<std::string> as_words(const ConfigEntry& entry, FlagKind kind) {
  const auto& value = entry.value;
  const auto expect = [&](bool holds, const char* type) {
    TESSERA_CHECK(holds, "\"{}\" must be {}, not {:.60}.", entry.key, type, value.dump());
  };
  if (kind == FlagKind::Lists) {
    expect(value.is_array() || value.is_string(), "an array");
    return {shielded(value.is_array() ? value.dump() : value.get<std::string>())};
  }
  const bool takes_many = kind == FlagKind::Texts || kind == FlagKind::Numbers;
  expect(!value.is_array() || (takes_many && !value.empty()),
         takes_many ? "one value or more" : "one value");
  std::vector<std::string> words;
  for (const auto& element : value.is_array() ? value : nlohmann::json::array({value})) {
    if (kind == FlagKind::Switch) {
      expect(element.is_boolean(), "true or false");
    } else if (kind == FlagKind::Number || kind == FlagKind::Numbers) {
      // A number may be in quotes, since TOML's integers cannot hold every 64-bit seed. The flag's
      // validator checks it.
      expect(element.is_number() || element.is_string(), "a number");
    } else {
      expect(element.is_string(), "a string");
    }
    words.push_back(element.is_string()         ? shielded(element.get<std::string>())
                    : element.is_number_float() ? fmt::to_string(element.get<double>())
                                                : element.dump());
  }
  return words;
}

/// Adds the flags of one heading of --help.
struct Section {
  void count(const char* name, int64_t& value, int64_t least, const char* help,
             int64_t most = kLargestCount) const {
    add(command.add_option(name, value, help), "N", FlagKind::Number)
        ->capture_default_str()
        ->transform(between(static_cast<double>(least), static_cast<double>(most), true));
  }
  void number(const char* name, double& value, const char* help, double least = 0) const {
    add(command.add_option(name, value, help), "X", FlagKind::Number)
        ->capture_default_str()
        ->check(between(least, 1e9, false));
  }
  void path(const char* name, std::filesystem::path& value, const char* kind,
            const char* help) const {
    add(command.add_option_function<std::string>(
            name, [=, &value](const auto& text) { value = to_path(text, name); }, help),
        kind, FlagKind::Text)
        ->default_str(value.string());
  }
  void files(const char* name, DataFiles& value, const char* help) const {
    const auto set = [=, &value](const std::vector<std::string>& texts) {
      for (const auto& text : texts) {
        value.push_back(to_path(text, name));
      }
    };
    add(command.add_option_function<std::vector<std::string>>(name, set, help), "FILE",
        FlagKind::Texts);
  }
  /// A list of patterns, given by repeating the flag or with commas between them.
  void patterns(const char* name, std::vector<std::string>& value, const char* help) const {
    add(command.add_option(name, value, help), "PATTERN", FlagKind::Texts)->delimiter(',');
  }
  template <typename Lists>
  void json(const char* name, Lists& value, const char* example, const char* help) const {
    const auto set = [=, &value](const std::string& text) {
      const auto parsed = detail::parse_json(text, name);
      TESSERA_CHECK(is_counts<Lists>(parsed),
                    "{}: expected lists of whole numbers such as {}, not {}.", name, example, text);
      value = parsed.template get<Lists>();
    };
    add(command.add_option_function<std::string>(name, set,
                                                 fmt::format("{}, as {}", help, example)),
        "JSON", FlagKind::Lists);
  }

  /// Giving the flag makes `value` the opposite of its default.
  void toggle(const char* name, bool& value, const char* help) const {
    kinds[name] = FlagKind::Switch;
    command
        .add_flag_function(
            name, [&value, usual = value](int64_t given) { value = usual != (given > 0); }, help)
        ->group(heading);
  }
  template <typename Value, typename Target>
  void choice(const char* name, Target& value,
              const std::vector<std::pair<std::string, Value>>& choices, const char* help) const {
    std::vector<std::string> names;
    std::ranges::transform(choices, std::back_inserter(names),
                           [](const auto& entry) { return entry.first; });
    const auto set = [&value, choices, names](const std::string& text) {
      value = choices[std::ranges::find(names, text) - names.begin()].second;
    };
    add(command.add_option_function<std::string>(name, set, help), "", FlagKind::Text)
        ->check(CLI::IsMember(names));
  }
  CLI::Option* add(CLI::Option* option, const char* type_name, FlagKind kind) const {
    kinds[option->get_name()] = kind;
    // `check_repeats` refuses a second value in better words than CLI11's.
    const bool takes_many = kind == FlagKind::Texts || kind == FlagKind::Numbers;
    return option->group(heading)->type_name(type_name)->multi_option_policy(
        takes_many ? CLI::MultiOptionPolicy::TakeAll : CLI::MultiOptionPolicy::TakeLast);
  }

  CLI::App& command;
  std::map<std::string, FlagKind>& kinds;
  const char* heading;
};

}  // namespace tessera::cli
