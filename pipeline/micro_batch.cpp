#include <fmt/ranges.h>

#include <tessera/pipeline/micro_batch.h>

namespace tessera::detail {

at::Tensor MicroBatch::field(const std::string& name) {
  const auto found = whole_.find(name);
  if (found == whole_.end() || !found->second.defined()) {
    return {};
  }
  auto& part = read_[name];
  if (!part.defined()) {
    part = cut_ ? cut_(found->second) : found->second;
  }
  return part;
}

Batch MicroBatch::all_fields() {
  Batch fields;
  for (const auto& [name, whole] : whole_) {
    fields[name] = field(name);
  }
  return fields;
}

std::string shape_of(const at::Tensor& tensor) {
  return tensor.defined() ? fmt::format("{}", tensor.sizes().vec()) : "(undefined)";
}

std::string describe_fields(const Batch& batch) {
  std::vector<std::string> fields;
  for (const auto& [name, field] : batch) {
    fields.push_back(fmt::format("{} {}", name, shape_of(field)));
  }
  return fields.empty() ? "none" : fmt::format("{}", fmt::join(fields, ", "));
}

}  // namespace tessera::detail
