#include <algorithm>
#include <chrono>

#include <fmt/format.h>
#include <unistd.h>

#include <tessera/training/report/tensorboard.h>

// An event file is a series of TFRecords, each an Event message. The few Protobuf fields that
// scalars need are encoded here, which spares users a Protobuf that must match LibTorch's.
namespace tessera::detail {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

template <typename Number>
std::string raw(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) {
    bytes += static_cast<char>(value | 0x80);
  }
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, WireType type, std::string_view payload) {
  return varint(number << 3 | type) + (type == kDelimited ? varint(payload.size()) : "") +
         std::string(payload);
}

/// CRC-32C, rotated and offset as TFRecord demands.
std::string masked_crc(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) {
      crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82f63b78U : 0);
    }
  }
  return raw<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8U);
}

double now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

Path new_event_file(const Path& folder) {
  make_folder(folder);
  return folder / fmt::format("events.out.tfevents.{:.6f}.tessera.{}", now(), getpid());
}

}  // namespace

TensorBoardWriter::TensorBoardWriter(const Path& folder) : file_(new_event_file(folder)) {
  write_event(field(3, kDelimited, "brain.Event:2"));
}

bool TensorBoardWriter::has_earlier_files() const {
  const auto& own = file_.path();
  return std::ranges::any_of(
      std::filesystem::directory_iterator(own.parent_path()), [&](const auto& entry) {
        const auto name = entry.path().filename();
        return name != own.filename() && name.string().starts_with("events.out.");
      });
}

void TensorBoardWriter::mark_start(int64_t first_step) {
  // A SessionLog whose status is START.
  write_event(field(2, kVarint, varint(first_step)) +
              field(7, kDelimited, field(1, kVarint, varint(1))));
}

void TensorBoardWriter::add_scalar(std::string_view tag, double value, int64_t step) {
  const auto scalar =
      field(1, kDelimited, tag) + field(2, kFixed32, raw(static_cast<float>(value)));
  write_event(field(2, kVarint, varint(step)) + field(5, kDelimited, field(1, kDelimited, scalar)));
}

void TensorBoardWriter::write_event(const std::string& fields) {
  const auto event = field(1, kFixed64, raw(now())) + fields;
  const auto length = raw<uint64_t>(event.size());
  file_.append(length + masked_crc(length) + event + masked_crc(event));
}

}  // namespace tessera::detail
