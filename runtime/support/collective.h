#pragma once

#include <cstdint>
#include <string>

namespace tessera {

/// Send is this rank's part of a move to another stage of a pipeline.
enum class Collective : uint8_t { AllReduce, AllGather, ReduceScatter, AllToAll, Send };
enum class ReduceOp : uint8_t { Sum, Avg, Max, Min, Product };

std::string to_string(Collective kind);
std::string to_string(ReduceOp op);

}  // namespace tessera
