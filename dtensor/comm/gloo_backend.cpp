#include <ATen/ATen.h>

#include <tessera/dtensor/comm/gloo_worker.h>
#include <tessera/dtensor/comm/message_cursor.h>
#include <tessera/dtensor/comm/reduce_kernel.h>

namespace tessera::detail {
namespace {

using Bytes = GlooChannel::Bytes;
using Room = GlooChannel::Room;

/// An all-reduce that would send more than this reduces in lanes, which takes a second round.
constexpr int64_t kMostBytesInOneRound = 256 << 10;

/// A message as one run of bytes: its own memory if that is adjacent, and otherwise a buffer.
class FlatMessage {
 public:
  explicit FlatMessage(const Message& message) : cursor_(message), size_(cursor_.remaining()) {
    if (size_ > 0 && cursor_.adjacent() == size_) {
      own_ = cursor_.take(size_);
    }
  }

  int64_t size() const { return size_; }
  Room room() const { return {own_, size_}; }

  /// Where a result can be put together, before `write` is called with it.
  std::byte* space() {
    if (own_ == nullptr && !buffer_.defined()) {
      buffer_ = at::empty({size_}, at::kByte);
    }
    return own_ != nullptr ? own_ : static_cast<std::byte*>(buffer_.data_ptr());
  }

  Bytes read() {
    cursor_.read(space(), size_);
    return {space(), static_cast<size_t>(size_)};
  }

  void write(const std::byte* source) {
    if (own_ == nullptr) {
      cursor_.write(source, size_);
    } else if (source != own_) {
      std::memmove(own_, source, size_);
    }
  }

 private:
  MessageCursor cursor_;
  int64_t size_;
  std::byte* own_ = nullptr;
  at::Tensor buffer_;
};

using Messages = std::vector<Message>;

std::vector<Bytes> read_all(std::vector<FlatMessage>& sources) {
  std::vector<Bytes> sent;
  std::ranges::transform(sources, std::back_inserter(sent), &FlatMessage::read);
  return sent;
}

void swap_into(GlooChannel& channel, const Call& call, const std::vector<Bytes>& sent,
               const Messages& outputs) {
  std::vector<FlatMessage> targets(outputs.begin(), outputs.end());
  std::vector<Room> rooms;
  std::ranges::transform(targets, std::back_inserter(rooms), &FlatMessage::room);
  const auto received = channel.swap(&call, sent, rooms);
  for (size_t member = 0; member < targets.size(); ++member) {
    targets[member].write(received[member]);
  }
}

/// Reduces what every member sends this rank into `target`.
void swap_and_reduce(GlooChannel& channel, const Call& call, const std::vector<Bytes>& sent,
                     std::byte* target) {
  const int64_t bytes = std::ssize(sent[channel.members().index]);
  const auto parts = channel.swap(&call, sent, std::vector(sent.size(), Room{.size = bytes}));
  reduce_arrays(target, parts, bytes, call.dtype, call.op);
}

void reduce_in_two_rounds(GlooChannel& channel, const Call& call, Bytes source, std::byte* target) {
  const int64_t members = std::ssize(channel.members().ranks);
  const int64_t bytes = std::ssize(source);
  const int64_t lane = (bytes + 64 * members - 1) / (64 * members) * 64;
  std::vector<Bytes> sent;
  std::vector<Room> rooms;
  for (int64_t member = 0; member < members; ++member) {
    const int64_t first = std::min(member * lane, bytes);
    sent.push_back(source.subspan(first, std::min(lane, bytes - first)));
    rooms.push_back({target + first, std::ssize(sent.back())});
  }
  const Room own = rooms[channel.members().index];
  swap_and_reduce(channel, call, sent, own.data);
  channel.swap(nullptr, std::vector(members, Bytes(own.data, own.size)), rooms);
}

/// Collectives between hosts. They reduce in the order that shared memory does, to the same bits.
class GlooBackend final : public Backend {
 public:
  explicit GlooBackend(const Membership& members) : worker_(members) {}

  std::string_view name() const override { return "gloo"; }

  Completion all_reduce(const Call& call, const Message& input, const Message& output) override {
    return start(call, {input}, {output}, [call](auto& channel, auto& inputs, auto& outputs) {
      FlatMessage source(inputs[0]);
      FlatMessage target(outputs[0]);
      const int64_t members = std::ssize(channel.members().ranks);
      if (members > 2 && source.size() * (members - 1) > kMostBytesInOneRound) {
        reduce_in_two_rounds(channel, call, source.read(), target.space());
      } else {
        swap_and_reduce(channel, call, std::vector(members, source.read()), target.space());
      }
      target.write(target.space());
    });
  }

  Completion all_gather(const Call& call, const Message& input, const Messages& outputs) override {
    return start(call, {input}, outputs, [call](auto& channel, auto& inputs, auto& targets) {
      FlatMessage source(inputs[0]);
      swap_into(channel, call, std::vector(targets.size(), source.read()), targets);
    });
  }

  Completion reduce_scatter(const Call& call, const Messages& inputs,
                            const Message& output) override {
    return start(call, inputs, {output}, [call](auto& channel, auto& parts, auto& outputs) {
      std::vector<FlatMessage> sources(parts.begin(), parts.end());
      FlatMessage target(outputs[0]);
      swap_and_reduce(channel, call, read_all(sources), target.space());
      target.write(target.space());
    });
  }

  Completion all_to_all(const Call& call, const Messages& inputs,
                        const Messages& outputs) override {
    return start(call, inputs, outputs, [call](auto& channel, auto& parts, auto& targets) {
      std::vector<FlatMessage> sources(parts.begin(), parts.end());
      swap_into(channel, call, read_all(sources), targets);
    });
  }

 private:
  using Algorithm = std::function<void(GlooChannel&, const Messages&, const Messages&)>;

  /// Gloo sends only from the host's memory, so a GPU's tensors are copied there and back.
  Completion start(const Call& call, Messages inputs, Messages outputs, Algorithm algorithm) {
    std::vector<std::pair<at::Tensor, at::Tensor>> staged;
    for (auto& message : inputs) {
      for (auto& piece : message) {
        piece = piece.is_cpu() ? piece : piece.cpu();
      }
    }
    for (auto& message : outputs) {
      for (auto& piece : message) {
        if (!piece.is_cpu()) {
          piece = staged.emplace_back(piece, at::empty(piece.sizes(), piece.scalar_type())).second;
        }
      }
    }
    auto finish = worker_.start(call, [inputs = std::move(inputs), outputs = std::move(outputs),
                                       algorithm = std::move(algorithm)](GlooChannel& channel) {
      algorithm(channel, inputs, outputs);
    });
    return [finish = std::move(finish), staged = std::move(staged)] {
      finish();
      for (const auto& [on_device, on_host] : staged) {
        on_device.copy_(on_host);
      }
    };
  }

  GlooWorker worker_;
};

}  // namespace

std::unique_ptr<Backend> make_gloo_backend(const Membership& members) {
  return std::make_unique<GlooBackend>(members);
}

}  // namespace tessera::detail
