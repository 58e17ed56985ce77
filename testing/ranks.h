#pragma once

#include <initializer_list>

#include <doctest/doctest.h>

#include <tessera/runtime/world.h>

/// A doctest case whose body runs as real processes, with a `tessera::World world`:
///
///     TEST_CASE_RANKS("a sum is the same everywhere", 2, 4) { CHECK(...); }
///
/// It runs once for each number of ranks. The first failure on any rank ends the others, and is
/// reported once, with its rank. A rank that asserts nothing fails. The program needs only
/// doctest's usual `main`. TESSERA_TEST_BACKEND=gloo runs the same tests over Gloo, and
/// TESSERA_TEST_DEVICE=cuda makes that the world's device.
#define TEST_CASE_RANKS(name, ...) \
  TESSERA_DETAIL_TEST_CASE(name, DOCTEST_ANONYMOUS(tessera_test_body_), __VA_ARGS__)

#define TESSERA_DETAIL_TEST_CASE(name, body, ...)          \
  static void body(const ::tessera::World& world);         \
  DOCTEST_TEST_CASE(name) {                                \
    ::tessera::testing::run_on_ranks({__VA_ARGS__}, body); \
  }                                                        \
  static void body([[maybe_unused]] const ::tessera::World& world)

namespace tessera::testing {

/// What TEST_CASE_RANKS calls. It starts this program again for each rank, on the present test.
void run_on_ranks(std::initializer_list<int> rank_counts, void (*body)(const World& world));

}  // namespace tessera::testing
