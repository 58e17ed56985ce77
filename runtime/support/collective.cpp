#include <array>

#include <tessera/runtime/support/collective.h>

namespace tessera {

std::string to_string(Collective kind) {
  constexpr std::array kNames{"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_string(ReduceOp op) {
  constexpr std::array kNames{"sum", "avg", "max", "min", "product"};
  return kNames.at(static_cast<size_t>(op));
}

}  // namespace tessera
