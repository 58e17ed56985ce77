#include <cstring>

#include <ATen/ATen.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <tessera/runtime/comm/gloo/gloo_channel.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

/// The bytes reserved for a `Call` at the start of a message. The data after it stays aligned.
constexpr int64_t kHeaderBytes = 256;
static_assert(sizeof(Call) <= kHeaderBytes);

std::byte* start_of(const at::Tensor& buffer) {
  return static_cast<std::byte*>(buffer.data_ptr());
}

}  // namespace

GlooChannel::GlooChannel(Membership members) : members_(std::move(members)) {
  const int64_t size = std::ssize(members_.ranks);
  capacity_ = std::max<int64_t>((int64_t{2} << 20) / size / 64 * 64, 4096);
  inboxes_ = at::empty({size * (kHeaderBytes + capacity_)}, at::kByte);
  outboxes_ = at::empty_like(inboxes_);
}

GlooChannel::~GlooChannel() = default;

void GlooChannel::connect() {
  gloo_ = connect_gloo(members_);
}

void GlooChannel::close() {
  gloo_.reset();
}

Ranks GlooChannel::awaited() const {
  if (const int64_t member = awaited_; member >= 0) {
    return {members_.ranks[member]};
  }
  Ranks others = members_.ranks;
  others.erase(others.begin() + members_.index);
  return others;
}

std::byte* GlooChannel::borrow(int64_t bytes) {
  scratch_.resize(std::max(scratch_.size(), borrowed_ + 1));
  auto& buffer = scratch_[borrowed_++];
  if (!buffer.defined() || buffer.numel() < bytes) {
    buffer.reset();
    buffer = at::empty({bytes}, at::kByte);
  }
  return start_of(buffer);
}

std::byte* GlooChannel::box(const at::Tensor& boxes, int64_t member) const {
  return start_of(boxes) + member * (kHeaderBytes + capacity_);
}

// Messages between two members are matched in the order in which they are posted.
void GlooChannel::transfer(const std::vector<Post>& receives, const std::vector<Post>& sends) {
  std::vector<std::pair<int64_t, c10::intrusive_ptr<c10d::Work>>> works;
  try {
    for (const auto* posts : {&receives, &sends}) {
      for (const auto& [member, bytes] : *posts) {
        awaited_ = member;
        std::vector tensors{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
        const auto peer = static_cast<int>(member);
        works.emplace_back(member, posts == &sends ? gloo_->send(tensors, peer, /*tag=*/0)
                                                   : gloo_->recv(tensors, peer, /*tag=*/0));
      }
    }
    for (const auto& [member, work] : works) {
      awaited_ = member;
      work->wait();
    }
  } catch (const std::exception& error) {
    throw LostConnection(message_of(error));
  }
}

void GlooChannel::agree(const Call& call, const std::vector<Bytes>& sent) {
  const int64_t size = std::ssize(sent);
  std::vector<Post> receives;
  std::vector<Post> sends;
  for (int64_t step = 1; step < size; ++step) {
    const int64_t member = (members_.index + step) % size;
    receives.push_back({member, Bytes(box(inboxes_, member), kHeaderBytes + capacity_)});
    const Bytes data = sent[member];
    if (step > 1 && data.data() == sent[sends.back().member].data() &&
        data.size() == sent[sends.back().member].size()) {
      sends.push_back({member, sends.back().bytes});
      continue;
    }
    const Bytes carried = std::ssize(data) <= capacity_ ? data : Bytes();
    std::byte* outbox = box(outboxes_, member);
    std::memset(outbox, 0, kHeaderBytes);
    std::memcpy(outbox, &call, sizeof(call));
    std::ranges::copy(carried, outbox + kHeaderBytes);
    sends.push_back({member, Bytes(outbox, kHeaderBytes + carried.size())});
  }
  transfer(receives, sends);
  std::vector<Call> calls(size, call);
  for (const auto& [member, bytes] : receives) {
    std::memcpy(&calls[member], bytes.data(), sizeof(Call));
  }
  check_calls_agree(calls, members_);
}

std::vector<const std::byte*> GlooChannel::trade(const Call* call, const std::vector<Bytes>& sent,
                                                 const std::vector<Room>& rooms) {
  if (call != nullptr) {
    agree(*call, sent);
  }
  const int64_t carried = call != nullptr ? capacity_ : 0;
  const int64_t size = std::ssize(sent);
  std::vector<const std::byte*> received(size, sent[members_.index].data());
  std::vector<Post> receives;
  std::vector<Post> sends;
  for (int64_t step = 1; step < size; ++step) {
    const int64_t member = (members_.index + step) % size;
    auto [data, bytes] = rooms[member];
    if (bytes <= carried) {
      data = box(inboxes_, member) + kHeaderBytes;
    } else {
      data = data != nullptr ? data : borrow(bytes);
      receives.push_back({member, Bytes(data, bytes)});
    }
    received[member] = data;
    if (std::ssize(sent[member]) > carried) {
      sends.push_back({member, sent[member]});
    }
  }
  transfer(receives, sends);
  return received;
}

}  // namespace tessera::detail
