#include <algorithm>
#include <array>
#include <mutex>

#include <fmt/format.h>

#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/recorder.h>

namespace tessera {
namespace {

std::mutex recorders_mutex;
std::vector<CollectiveRecorder*> recorders;

}  // namespace

CollectiveRecorder::CollectiveRecorder() {
  const std::scoped_lock lock(recorders_mutex);
  recorders.push_back(this);
}

CollectiveRecorder::~CollectiveRecorder() {
  const std::scoped_lock lock(recorders_mutex);
  std::erase(recorders, this);
}

int64_t CollectiveRecorder::count(Collective kind, std::string_view axis) const {
  return std::ranges::count_if(collectives_, [&](const auto& record) {
    return record.kind == kind && (axis.empty() || record.axis == axis);
  });
}

void CollectiveRecorder::clear() {
  const std::scoped_lock lock(recorders_mutex);
  collectives_.clear();
  fallbacks_.clear();
  unplanned_.clear();
}

std::string CollectiveRecorder::to_string() const {
  std::string table;
  for (const auto& record : collectives_) {
    table += fmt::format("{:<15}{:<12}{:>12} B  {:<24}{}\n", tessera::to_string(record.kind),
                         record.axis, record.bytes, record.op, record.module);
  }
  for (const auto& op : fallbacks_) {
    table += fmt::format("{:<43}{}\n", "fallback", op);
  }
  return table;
}

void detail::Recording::add_collective(Collective kind, std::string_view axis, int64_t bytes) {
  const std::scoped_lock lock(recorders_mutex);
  for (auto* recorder : recorders) {
    recorder->collectives_.push_back(
        {kind, std::string(axis), bytes, std::string(op), std::string(module)});
  }
}

void detail::Recording::add_unplanned(const std::function<std::string()>& describe) {
  const std::scoped_lock lock(recorders_mutex);
  for (auto* recorder : recorders) {
    recorder->unplanned_.push_back(describe());
  }
}

void detail::Recording::add_fallback() {
  const std::scoped_lock lock(recorders_mutex);
  for (auto* recorder : recorders) {
    recorder->fallbacks_.emplace_back(op);
  }
}

}  // namespace tessera
