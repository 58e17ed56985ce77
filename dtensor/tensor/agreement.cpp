#include <deque>
#include <numeric>

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/memory_meter.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

/// A claim reads a tensor on the host whole up to this many elements, and otherwise a sample.
constexpr int64_t kMostReadWhole = 1 << 18;
constexpr int64_t kSampleSize = 1 << 14;
/// Bounds the samples that wait in a program that runs no backward pass.
constexpr size_t kMostLateClaims = 256;

bool is_in_backward() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

/// A claim about a tensor on a GPU, whose sample is still on its way to the host.
struct LateClaim {
  DeviceMesh mesh;
  Claim claim;
  std::string subject;
  std::string module;
  at::Tensor sample;
  c10::Event copied;
  /// These two detect a repeated claim of the same values, such as a rotary table in every layer.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  uint64_t place_and_version;
  bool is_from_earlier_pass = false;
};

thread_local std::deque<LateClaim> late_claims;

void add_oldest_late_claim() {
  auto late = std::move(late_claims.front());
  late_claims.pop_front();
  late.copied.synchronize();
  late.claim.subject = late.subject;
  late.claim.module = late.module;
  late.claim.value = mix(late.claim.value, fingerprint(late.sample));
  add_claim(grid_of(late.mesh), late.claim);
}

void claim_later(const DeviceMesh& mesh, const at::Tensor& plain, Claim claim) {
  const uint64_t place_and_version =
      mix(mix(claim.value, plain.storage_offset()), version_of(plain));
  if (std::ranges::any_of(late_claims, [&](const LateClaim& late) {
        return late.storage._unsafe_get_target() == plain.storage().unsafeGetStorageImpl() &&
               late.place_and_version == place_and_version && !late.is_from_earlier_pass;
      })) {
    return;
  }
  const auto sample = sample_of(plain, kSampleSize);
  const auto on_host = at::empty(sample.sizes(), at::dtype(sample.dtype()).pinned_memory(true));
  on_host.copy_(sample, /*non_blocking=*/true);
  c10::Event copied(plain.device().type());
  copied.record(c10::impl::VirtualGuardImpl(plain.device().type()).getStream(plain.device()));
  claim.is_made_by_all = false;
  late_claims.push_back({mesh, claim, std::string(claim.subject), std::string(claim.module),
                         on_host, std::move(copied), plain.storage().getWeakStorageImpl(),
                         place_and_version});
  if (late_claims.size() > kMostLateClaims) {
    add_oldest_late_claim();
  }
}

/// The GPU has long finished the pass before this one, so reading its samples costs no wait.
void add_claims_of_earlier_pass() {
  while (!late_claims.empty() && late_claims.front().is_from_earlier_pass) {
    add_oldest_late_claim();
  }
  for (auto& late : late_claims) {
    late.is_from_earlier_pass = true;
  }
}

void add_and_follow_up(const DeviceMesh& mesh, const Claim& claim) {
  add_claim(grid_of(mesh), claim);
  if (is_in_backward()) {
    settle_after_backward(mesh);
  }
}

/// Narrows each broadcast dim to one index, so that hashing does not copy out an expanded tensor.
at::Tensor without_repeats(at::Tensor plain) {
  for (int64_t dim = 0; dim < plain.dim(); ++dim) {
    if (plain.stride(dim) == 0 && plain.size(dim) > 1) {
      plain = plain.narrow(dim, 0, 1);
    }
  }
  return plain;
}

void claim_tensor(const DeviceMesh& mesh, const at::Tensor& given, Claim claim) {
  if (given.layout() != at::kStrided || given.is_nested() || given.is_quantized() ||
      given.is_meta() || given._is_zerotensor()) {
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto plain = without_repeats(given);
  claim.value = mix_all(0, given.sizes());
  if (!plain.is_cpu()) {
    claim_later(mesh, plain, claim);
    return;
  }
  claim.value =
      mix(claim.value,
          fingerprint(plain.numel() <= kMostReadWhole ? plain : sample_of(plain, kSampleSize)));
  add_and_follow_up(mesh, claim);
}

}  // namespace

uint64_t fingerprint(const at::Tensor& plain) {
  if (skips_values) {
    return 0;
  }
  const bool is_ready = plain.is_cpu() && plain.is_contiguous() && !plain.is_conj() &&
                        !plain.is_neg() && !plain._is_zerotensor();
  const auto dense = is_ready ? plain : dense_on_host(plain.detach());
  const auto bytes = bytes_of(dense);
  return mix(mix_all(static_cast<uint64_t>(dense.scalar_type()), dense.sizes()),
             XXH3_64bits(bytes.data(), bytes.size()));
}

at::Tensor sample_of(const at::Tensor& plain, int64_t most) {
  if (plain.numel() <= most) {
    return plain;
  }
  // A step that shares a factor with the sizes would meet the same few columns in every row.
  int64_t step = (plain.numel() + most - 1) / most;
  while (std::gcd(step, plain.numel()) > 1) {
    ++step;
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  return plain.is_contiguous()
             ? plain.view(-1).slice(0, 0, std::nullopt, step)
             : plain.take(at::arange(0, plain.numel(), step, plain.options().dtype(at::kLong)));
}

void check_replicated(const at::Tensor& plain, Group& ranks, std::string_view what,
                      std::string_view advice) {
  if (ranks.size() > 1) {
    const auto different = ranks.dissenters(fingerprint(plain));
    TESSERA_CHECK(different.empty(), "{} on {} differs from that on rank {}. {}", what,
                  name_ranks(different), ranks.ranks()[0], advice);
  }
}

void check_plain_input(const at::Tensor& plain, const Grid& grid, std::string_view user) {
  check_replicated(plain, *grid.line(grid.all_axes()).group,
                   fmt::format("{}{}a plain input", user, user.empty() ? "" : ": "),
                   "A plain tensor must be the same on every rank. Split a batch with "
                   "shard_batch, or declare each rank's part with from_local.");
}

void claim_value(const DeviceMesh& mesh, Claim::Kind kind, uint64_t value, bool is_made_by_all) {
  if (compares_ranks(grid_of(mesh))) {
    add_and_follow_up(
        mesh, {kind, value, Recording::op, Recording::module, is_made_by_all || is_in_backward()});
  }
}

void claim_plain(const DeviceMesh& mesh, const at::Tensor& plain) {
  if (compares_ranks(grid_of(mesh))) {
    claim_tensor(mesh, plain,
                 {.kind = Claim::Kind::PlainTensor,
                  .subject = Recording::op.empty() ? "user code" : Recording::op,
                  .module = Recording::module});
  }
}

void claim_replicas(TensorState& state, std::string_view name, bool is_made_by_all) {
  const auto& spec = *state.spec;
  if (compares_ranks(spec.grid())) {
    claim_tensor(spec.mesh, state.local,
                 {.kind = Claim::Kind::Replicas,
                  .subject = name,
                  .is_made_by_all = is_made_by_all && spec.layout.is_replicated(),
                  .axes = spec.layout.axes_where(&AxisState::is_replicated)});
  }
}

void settle_after_backward(const DeviceMesh& mesh) {
  using Meshes = std::map<uint64_t, DeviceMesh>;
  thread_local int known_pass = -1;
  thread_local std::weak_ptr<Meshes> known_meshes;
  const auto& grid = grid_of(mesh);
  if (sync_pauses > 0 || !compares_ranks(grid)) {
    return;
  }
  require_settling(grid);
  auto meshes = known_meshes.lock();
  if (const int pass = torch::autograd::get_current_graph_task_id();
      std::exchange(known_pass, pass) != pass || !meshes) {
    known_meshes = meshes = std::make_shared<Meshes>();
    // The callback queues a second one, which runs after the gradient reductions. Their collectives
    // may carry the claims, and leave nothing to settle.
    auto& engine = torch::autograd::Engine::get_default_engine();
    engine.queue_callback([&engine, meshes] {
      engine.queue_callback([meshes] {
        add_claims_of_earlier_pass();
        for (const auto& [id, reached] : *meshes) {
          settle_claims(grid_of(reached));
        }
      });
    });
  }
  meshes->try_emplace(grid.id, mesh);
}

void settle_now(const DeviceMesh& mesh) {
  if (const auto& grid = grid_of(mesh); compares_ranks(grid)) {
    require_settling(grid);
    settle_claims(grid);
  }
}

}  // namespace tessera::detail
