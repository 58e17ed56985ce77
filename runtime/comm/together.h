#pragma once

#include <c10/util/Exception.h>

#include <tessera/runtime/world.h>

// For work that may fail on one rank alone, as work on files does.
namespace tessera::detail {

/// An error that every rank throws at the same point, so that they can catch it and go on.
struct SharedError : c10::Error {
  using c10::Error::Error;
};

/// Throws a SharedError. Every rank must call it. The job's message blames no one rank.
[[noreturn]] void fail_everywhere(const std::string& cause);

/// The message of what `action` throws. It is empty if nothing is thrown.
std::string failure_of(const std::function<void()>& action);

/// Runs `action`, and throws on every rank if it threw on any, or if their results differ.
/// `purpose` is a verb phrase for messages, such as "save a checkpoint".
std::string together(const World& world, std::string_view purpose,
                     const std::function<std::string()>& action);

/// Runs `action` on rank 0, and throws on every rank if it threw.
void on_first_rank(const World& world, std::string_view purpose,
                   const std::function<void()>& action);

}  // namespace tessera::detail
