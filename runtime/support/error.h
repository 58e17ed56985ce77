#pragma once

#include <string>

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace tessera::detail {

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args arguments);

/// Throws a c10::Error whose text is the message alone, with no stack trace.
template <typename... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw_error(format.get(), fmt::make_format_args(arguments...));
}

/// An exception's text without LibTorch's stack trace.
std::string message_of(const std::exception& error);

}  // namespace tessera::detail

/// Formats its message only when the condition fails.
#define TESSERA_CHECK(condition, ...) \
  ((condition) ? static_cast<void>(0) : ::tessera::detail::fail(__VA_ARGS__))
