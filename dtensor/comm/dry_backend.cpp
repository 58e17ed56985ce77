#include <tessera/dtensor/comm/backend.h>

namespace tessera::detail {
namespace {

class DryBackend final : public Backend {
 public:
  std::string_view name() const override { return "dry run"; }

  Completion all_reduce(const Call& /*call*/, const Message& /*input*/,
                        const Message& /*output*/) override {
    return {};
  }
  Completion all_gather(const Call& /*call*/, const Message& /*input*/,
                        const std::vector<Message>& /*outputs*/) override {
    return {};
  }
  Completion reduce_scatter(const Call& /*call*/, const std::vector<Message>& /*inputs*/,
                            const Message& /*output*/) override {
    return {};
  }
  Completion all_to_all(const Call& /*call*/, const std::vector<Message>& /*inputs*/,
                        const std::vector<Message>& /*outputs*/) override {
    return {};
  }
};

}  // namespace

std::unique_ptr<Backend> make_dry_backend() {
  return std::make_unique<DryBackend>();
}

}  // namespace tessera::detail
