#pragma once

#include <string>
#include <string_view>

namespace tessera::detail {

/// `text` with control characters and invalid UTF-8 escaped, so that a name from a user cannot
/// command the terminal. Line ends stay if `has_lines`.
std::string printable(std::string_view text, bool has_lines = false);

/// Writes a message, made printable, to standard error. It does not throw if nobody is reading.
void tell_user(std::string_view message);

}  // namespace tessera::detail
