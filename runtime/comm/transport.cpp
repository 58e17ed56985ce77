#include <mutex>

#include <tessera/runtime/comm/transport.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

/// Tells the user that Gloo replaces shared memory. It does so once in a process, since the reason
/// is the same for all its groups.
void mention_fallback(const Ranks& ranks, const std::string& obstacle) {
  static std::once_flag once;
  std::call_once(once, [&] {
    fmt::print(stderr, "Note: {} use Gloo, which is slower than shared memory: {}.\n",
               name_ranks(ranks), obstacle);
  });
}

class JobTransport final : public Transport {
 public:
  bool has_peers() const override { return true; }

  std::unique_ptr<Backend> connect(const Membership& members, BackendKind kind) const override {
    if (kind == BackendKind::Gloo) {
      return make_gloo_backend(members);
    }
    std::string obstacle;
    if (auto shared_memory = make_shm_backend(members, obstacle)) {
      return shared_memory;
    }
    TESSERA_CHECK(
        kind != BackendKind::SharedMemory,
        "the shm backend was asked for, but {} cannot share memory: {}. Use auto or gloo.",
        name_ranks(members.ranks), obstacle.empty() ? "they are on different hosts" : obstacle);
    if (!obstacle.empty() && members.index == 0) {
      mention_fallback(members.ranks, obstacle);
    }
    return make_gloo_backend(members);
  }

  std::vector<std::string> exchange(const Membership& members, int64_t number,
                                    std::string_view purpose,
                                    const std::string& text) const override {
    return Job::get().exchange(fmt::format("{}/{}", members.key, number), members.ranks, text,
                               members.timeout, purpose);
  }
};

class RehearsingTransport final : public Transport {
 public:
  bool has_peers() const override { return false; }

  std::unique_ptr<Backend> connect(const Membership& members, BackendKind /*kind*/) const override {
    return make_dry_backend(members.index);
  }

  std::vector<std::string> exchange(const Membership& members, int64_t /*number*/,
                                    std::string_view /*purpose*/,
                                    const std::string& text) const override {
    return {members.ranks.size(), text};
  }
};

}  // namespace

// Neither is ever destroyed, so that they outlive every world.

const Transport& job_transport() {
  static const auto* const transport = new JobTransport;
  return *transport;
}

const Transport& rehearsing_transport() {
  static const auto* const transport = new RehearsingTransport;
  return *transport;
}

}  // namespace tessera::detail
