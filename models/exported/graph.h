#pragma once

#include <tessera/models/exported/schema.h>

namespace tessera::detail::pt2 {

/// Adds the nodes of `graph` to `program` as steps, with the calls of modules that made them.
/// `names` has the graph's inputs, and gains its other values. `program` must have its modules.
void read_graph(const Json& graph, SlotNames& names, Program& program);

/// Fills in which tensors each step frees, and which cross the border of each call. The program
/// must be complete otherwise.
void find_lifetimes(Program& program);

}  // namespace tessera::detail::pt2
