#pragma once

#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// Every module under `root` with its dotted name, `root` itself with "".
std::vector<std::pair<std::string, torch::nn::Module*>> modules_by_name(
    const torch::nn::Module& root, bool with_aliases = false);
/// Whether a plan's pattern names this module.
bool plan_pattern_matches(const std::string& pattern, const std::string& name);
/// Gives the modules under `root` the names that records and errors show.
void name_modules(const torch::nn::Module& root);

}  // namespace tessera::detail
