#include <ATen/ATen.h>

#include <tessera/runtime/comm/gloo/gloo_worker.h>
#include <tessera/runtime/comm/message_cursor.h>
#include <tessera/runtime/comm/reduce_kernel.h>

namespace tessera::detail {
namespace {

using Bytes = GlooChannel::Bytes;
using Room = GlooChannel::Room;

/// What a rank sends another in one round. Buffers of this size stay in the cache.
constexpr int64_t kRoundBytes = 1 << 20;
/// An all-reduce that would send more than this runs as a reduce-scatter and an all-gather, which
/// sends less but takes two exchanges.
constexpr int64_t kMostBytesInOneTrade = 256 << 10;

/// The next bytes of a message.
class Chunk {
 public:
  Chunk(GlooChannel& channel, MessageCursor& cursor, int64_t limit)
      : channel_(channel), cursor_(cursor), size_(std::min(cursor.remaining(), limit)) {}

  /// The chunk's place in the message if that is contiguous, so that Gloo can receive straight into
  /// it. Otherwise `data` is null. `write` may follow in either case.
  Room room() {
    if (own_ == nullptr && size_ > 0 && cursor_.adjacent() >= size_) {
      own_ = cursor_.take(size_);
    }
    return {own_, size_};
  }

  /// The chunk's place in the message if that is contiguous, and otherwise a scratch buffer.
  Bytes space() {
    const auto [data, size] = room();
    return {data != nullptr ? data : channel_.borrow(size), static_cast<size_t>(size)};
  }

  Bytes read() {
    const Bytes bytes = space();
    if (own_ == nullptr) {
      cursor_.read(bytes.data(), size_);
    }
    return bytes;
  }

  void write(const std::byte* source) {
    if (own_ == nullptr) {
      cursor_.write(source, size_);
    } else if (source != own_) {
      std::memmove(own_, source, size_);
    }
  }

  void write_reduced(const Call& call, const std::vector<const std::byte*>& parts) {
    cursor_.write_reduced(call, parts, size_);
  }

 private:
  GlooChannel& channel_;
  MessageCursor& cursor_;
  int64_t size_;
  std::byte* own_ = nullptr;
};

using Messages = std::vector<Message>;

/// One round of a collective. Only the first checks that the members agree.
struct Round {
  int64_t members() const { return std::ssize(channel.members().ranks); }

  /// What each member is sent. A lone source goes to all.
  std::vector<Bytes> read() {
    std::vector<Bytes> sent;
    std::ranges::transform(sources, std::back_inserter(sent), &Chunk::read);
    sent.resize(members(), Bytes(sent[0]));
    return sent;
  }

  /// Sends each member its part, and returns the parts that they send this rank to reduce. Each is
  /// as long as this rank's own.
  std::vector<const std::byte*> trade_parts(const std::vector<Bytes>& sent) const {
    const Room any{.size = std::ssize(sent[channel.members().index])};
    return channel.trade(unchecked, sent, std::vector(sent.size(), any));
  }

  GlooChannel& channel;
  const Call& call;
  const Call* unchecked;
  std::vector<Chunk> sources;
  std::vector<Chunk> targets;
};

void deliver(Round& round) {
  std::vector<Room> rooms;
  std::ranges::transform(round.targets, std::back_inserter(rooms), &Chunk::room);
  const auto received = round.channel.trade(round.unchecked, round.read(), rooms);
  for (size_t member = 0; member < received.size(); ++member) {
    round.targets[member].write(received[member]);
  }
}

void reduce_all(Round& round) {
  round.targets[0].write_reduced(round.call, round.trade_parts(round.read()));
}

/// An all-reduce in two steps: each member reduces one slice (lane) of the source, and then the
/// slices are all-gathered.
void reduce_in_lanes(Round& round) {
  const Bytes source = round.sources[0].read();
  std::byte* target = round.targets[0].space().data();
  const int64_t members = round.members();
  const int64_t bytes = std::ssize(source);
  const int64_t lane = (bytes + 64 * members - 1) / (64 * members) * 64;
  std::vector<Bytes> sent;
  std::vector<Room> rooms;
  for (int64_t member = 0; member < members; ++member) {
    const int64_t first = std::min(member * lane, bytes);
    sent.push_back(source.subspan(first, std::min(lane, bytes - first)));
    rooms.push_back({target + first, std::ssize(sent.back())});
  }
  const Room own = rooms[round.channel.members().index];
  reduce_arrays(own.data, round.trade_parts(sent), own.size, round.call.dtype, round.call.op);
  round.channel.trade(nullptr, std::vector(members, Bytes(own.data, own.size)), rooms);
  round.targets[0].write(target);
}

struct Algorithm {
  void (*run)(Round& round);
  /// How much of each message a round takes.
  int64_t step = kRoundBytes;
};

/// Ranks may need different numbers of rounds, but the two ends of each message count alike.
void run_in_rounds(GlooChannel& channel, const Call& call, const Messages& inputs,
                   const Messages& outputs, Algorithm algorithm) {
  std::vector<MessageCursor> sources(inputs.begin(), inputs.end());
  std::vector<MessageCursor> targets(outputs.begin(), outputs.end());
  const auto next_chunks = [&](std::vector<MessageCursor>& cursors) {
    std::vector<Chunk> chunks;
    chunks.reserve(cursors.size());
    for (auto& cursor : cursors) {
      chunks.emplace_back(channel, cursor, algorithm.step);
    }
    return chunks;
  };
  const auto has_more = [](const std::vector<MessageCursor>& cursors) {
    return std::ranges::any_of(cursors, [](const auto& cursor) { return cursor.remaining() > 0; });
  };
  for (const Call* unchecked = &call;
       unchecked != nullptr || has_more(sources) || has_more(targets); unchecked = nullptr) {
    Round round{channel, call, unchecked, next_chunks(sources), next_chunks(targets)};
    channel.release();
    algorithm.run(round);
  }
}

/// Collectives between hosts. They reduce in the order that shared memory does, to the same bits.
class GlooBackend final : public Backend {
 public:
  explicit GlooBackend(const Membership& members)
      : worker_(members), members_(std::ssize(members.ranks)) {}

  std::string_view name() const override { return "gloo"; }

  Completion all_reduce(const Call& call, const Message& input, const Message& output) override {
    const bool in_lanes = members_ > 2 && byte_size(input) * (members_ - 1) > kMostBytesInOneTrade;
    return start(
        call, {input}, {output},
        in_lanes ? Algorithm{reduce_in_lanes, kRoundBytes * members_} : Algorithm{reduce_all});
  }

  Completion all_gather(const Call& call, const Message& input, const Messages& outputs) override {
    return start(call, {input}, outputs, {deliver});
  }

  Completion reduce_scatter(const Call& call, const Messages& inputs,
                            const Message& output) override {
    return start(call, inputs, {output}, {reduce_all});
  }

  Completion all_to_all(const Call& call, const Messages& inputs,
                        const Messages& outputs) override {
    return start(call, inputs, outputs, {deliver});
  }

  Completion send_receive(const Call& call, const Messages& sent,
                          const Messages& received) override {
    return start(call, sent, received, {deliver});
  }

 private:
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
    auto finish = worker_.start(call, [call, algorithm, inputs = std::move(inputs),
                                       outputs = std::move(outputs)](GlooChannel& channel) {
      run_in_rounds(channel, call, inputs, outputs, algorithm);
    });
    return [finish = std::move(finish), staged = std::move(staged)] {
      finish();
      for (const auto& [on_device, on_host] : staged) {
        on_device.copy_(on_host);
      }
    };
  }

  GlooWorker worker_;
  int64_t members_;
};

}  // namespace

std::unique_ptr<Backend> make_gloo_backend(const Membership& members) {
  return std::make_unique<GlooBackend>(members);
}

}  // namespace tessera::detail
