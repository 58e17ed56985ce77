#include <cstdio>

#include <fmt/format.h>

#include <tessera/runtime/job/terminal.h>

namespace tessera::detail {

std::string printable(std::string_view text, bool has_lines) {
  // fmt knows what Unicode can print. Its quotes, and its escapes of harmless characters, are
  // undone.
  const auto quoted = fmt::format("{:?}", text);
  std::string result;
  for (size_t index = 1; index + 1 < quoted.size(); ++index) {
    if (quoted[index] != '\\') {
      result += quoted[index];
    } else if (const char escaped = quoted[++index]; escaped == '\\' || escaped == '"') {
      result += escaped;
    } else {
      result += escaped == 'n' && has_lines ? "\n" : std::string{'\\', escaped};
    }
  }
  return result;
}

void tell_user(std::string_view message) {
  std::fputs((printable(message, /*has_lines=*/true) + "\n").c_str(), stderr);
}

}  // namespace tessera::detail
