#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/pipeline/micro_batch.h>
#include <tessera/pipeline/outputs.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

struct OutputPart {
  size_t mesh;
  /// Its place among the micro-batches of its pipeline, and so its label.
  int64_t micro_batch;
  int64_t rows;
  Tensors tensors;
};

/// In the order of their rows, with no tensors yet.
std::vector<OutputPart> list_parts(const std::vector<Stages>& pipelines, int64_t rows) {
  std::vector<OutputPart> parts;
  for (const auto& stages : pipelines) {
    for (int64_t index = 0; const auto& part : stages.micro_batches_of(rows)) {
      parts.push_back({stages.mesh_of(stages.count() - 1), index++, part.samples});
    }
  }
  return parts;
}

void share_parts(Mailbox& mailbox, std::vector<OutputPart>& parts,
                 const std::vector<Tensors>& own) {
  std::vector<int64_t> counts(mailbox.meshes().size());
  for (const auto& part : parts) {
    ++counts[part.mesh];
  }
  const int64_t own_count = counts[mailbox.own()];
  for (size_t peer = 0; peer < counts.size(); ++peer) {
    for (int64_t micro_batch = 0; micro_batch < own_count; ++micro_batch) {
      Parcels parcels;
      for (const auto& tensor : own[micro_batch]) {
        parcels.push_back({tensor});
      }
      mailbox.send(peer, micro_batch, std::move(parcels));
    }
    mailbox.exchange(peer, {.sends = own_count, .receives = counts[peer]});
  }
  for (auto& part : parts) {
    for (const auto& parcel : mailbox.receive(part.mesh, part.micro_batch)) {
      part.tensors.push_back(parcel.tensor.defined() ? full_tensor(parcel.tensor) : at::Tensor());
    }
  }
  mailbox.flush();
}

at::Tensor join_output(const std::vector<OutputPart>& parts, size_t index) {
  const auto& first = parts[0].tensors[index];
  if (parts.size() == 1) {
    // The segment may have given a parameter or a field itself.
    return first.defined() ? first.clone() : first;
  }
  Tensors pieces;
  for (const auto& part : parts) {
    const auto& piece = pieces.emplace_back(part.tensors[index]);
    TESSERA_CHECK(!piece.defined() || (piece.dim() > 0 && piece.size(0) == part.rows),
                  "Pipeline: output {} has shape {} for a micro-batch of {} rows, so the "
                  "micro-batches cannot be joined. Make the rows its first dim, or drop it in the "
                  "last segment.",
                  index, shape_of(piece), part.rows);
    TESSERA_CHECK(piece.defined() == first.defined() &&
                      (!piece.defined() || piece.sizes().slice(1) == first.sizes().slice(1)),
                  "Pipeline: output {} has shape {} for one micro-batch and {} for another. Only "
                  "the rows may differ.",
                  index, shape_of(first), shape_of(piece));
  }
  return first.defined() ? at::cat(pieces) : first;
}

}  // namespace

Tensors gather_outputs(Mailbox& mailbox, const std::vector<Stages>& pipelines, int64_t rows,
                       const std::vector<Tensors>& own) {
  const at::NoGradGuard no_grad;
  auto parts = list_parts(pipelines, rows);
  share_parts(mailbox, parts, own);
  const size_t count = parts[0].tensors.size();
  for (const auto& part : parts) {
    TESSERA_CHECK(part.tensors.size() == count,
                  "Pipeline: the last segment gives {} tensors for one micro-batch and {} for "
                  "another.",
                  count, part.tensors.size());
  }
  Tensors outputs;
  for (size_t index = 0; index < count; ++index) {
    outputs.push_back(join_output(parts, index));
  }
  return outputs;
}

}  // namespace tessera::detail
