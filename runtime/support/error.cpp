#include <tessera/runtime/support/error.h>

namespace tessera::detail {

void throw_error(fmt::string_view format, fmt::format_args arguments) {
  throw c10::Error(fmt::vformat(format, arguments), nullptr);
}

std::string message_of(const std::exception& error) {
  const auto* ours = dynamic_cast<const c10::Error*>(&error);
  const std::string text = ours != nullptr ? ours->what_without_backtrace() : error.what();
  // Errors that LibTorch rethrows as another type carry the trace in their text.
  return text.substr(0, text.find("\nException raised from"));
}

}  // namespace tessera::detail
