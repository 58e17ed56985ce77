#pragma once

#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// Every module under `root` with its dotted name, `root` itself with "".
std::vector<std::pair<std::string, torch::nn::Module*>> modules_by_name(
    const torch::nn::Module& root, bool with_aliases = false);
/// A dotted name with "*" for the indices in it.
std::string with_wildcards(const std::string& name);
/// Gives the modules under `root` the names that records and errors show.
void name_modules(const torch::nn::Module& root);

/// A second name, besides the one it is registered under, by which plans can find a module.
void add_plan_alias(torch::nn::Module& module, std::string alias);

}  // namespace tessera::detail
