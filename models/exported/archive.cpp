#include <bit>

#include <ATen/ATen.h>
#include <caffe2/serialize/inline_container.h>

#include <tessera/models/exported/archive.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/pieces.h>

namespace tessera::detail::pt2 {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLargestText = 100'000'000;
/// The header that a zip archive has before each record: how it starts, its size, and where it
/// says how the record is compressed.
constexpr std::string_view kRecordHeader = "PK\3\4";
constexpr size_t kRecordHeaderBytes = 30;
constexpr size_t kMethodOffset = 8;

class BytesAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit BytesAdapter(std::string_view file) : file_(file) {}

  size_t size() const override { return file_.size(); }

  size_t read(uint64_t position, void* target, size_t count, const char* /*what*/) const override {
    // LibTorch's reader unpacks two short records as it opens an archive, with no limit of its own.
    constexpr size_t kLongestAtOpening = 4096;
    if (position >= file_.size() || (is_opening && is_in_records_ && count > kLongestAtOpening)) {
      return 0;
    }
    const auto part = file_.substr(position, count);
    is_in_records_ |= count == kRecordHeaderBytes && part.starts_with(kRecordHeader);
    return part.copy(static_cast<char*>(target), part.size());
  }

  bool is_opening = true;

 private:
  std::string_view file_;
  mutable bool is_in_records_ = false;
};

}  // namespace

Archive::Archive(std::string_view file) : file_(file) {
  TESSERA_CHECK(!file.starts_with("version https://git-lfs"),
                "it is a Git LFS pointer, not the model. Run `git lfs pull`.");
  TESSERA_CHECK(file.starts_with(kRecordHeader),
                "it is not a zip archive, as the files of torch.export.save are.");
  const auto adapter = std::make_shared<BytesAdapter>(file);
  try {
    reader_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(adapter);
  } catch (const std::exception&) {
    fail("the archive is truncated or damaged, or PyTorch did not write it.");
  }
  adapter->is_opening = false;
  TESSERA_CHECK(!has("data.pkl"),
                "it is from torch.save or TorchScript, and pickles are never read. Write it with "
                "torch.export.save.");
  TESSERA_CHECK(has("archive_format") && text_of("archive_format") == "pt2",
                "it is not in the format that torch.export.save writes since PyTorch 2.9.");
  TESSERA_CHECK(!has("byteorder") || text_of("byteorder") == "little",
                "its numbers are not little-endian.");
}

Archive::~Archive() = default;

bool Archive::has(const std::string& record) const {
  return reader_->hasRecord(record);
}

std::string Archive::text_of(const std::string& record) const {
  TESSERA_CHECK(has(record), "the archive has no {:.200}.", record);
  const size_t size = reader_->getRecordSize(record);
  TESSERA_CHECK(size <= kLargestText, "{} has {} bytes, over the limit of {}.", record, size,
                kLargestText);
  std::string text(size, '\0');
  reader_->getRecord(record, text.data(), size);
  return text;
}

std::string_view Archive::bytes_of(const std::string& record) const {
  TESSERA_CHECK(has(record), "the archive has no {:.200}.", record);
  const size_t header = reader_->getRecordHeaderOffset(record);
  const auto lies_in_file = [&](size_t begin, size_t size) {
    TESSERA_CHECK(begin <= file_.size() && size <= file_.size() - begin,
                  "{} reaches past the end of the file.", record);
    return file_.substr(begin, size);
  };
  TESSERA_CHECK(
      lies_in_file(header, kRecordHeaderBytes).substr(kMethodOffset, 2) == std::string(2, '\0'),
      "{} is compressed, so a rank could not read its part alone. Use the file as "
      "torch.export.save wrote it.",
      record);
  return lies_in_file(reader_->getRecordOffset(record), reader_->getRecordSize(record));
}

at::Tensor ArchivedTensor::read(const Region& region) const {
  auto result = at::empty(sizes_of(region), dtype);
  if (result.numel() == 0) {
    return result;
  }
  // As bytes, since the elements may not be aligned.
  const int64_t width = result.element_size();
  auto shape = sizes;
  auto steps = strides;
  auto positions = region;
  for (auto& step : steps) {
    step *= width;
  }
  shape.push_back(width);
  steps.push_back(1);
  positions.push_back({{0, width}});
  const auto piece =
      piece_of(at::from_blob(const_cast<char*>(bytes.data()), shape, steps, at::kByte), positions);
  at::from_blob(result.data_ptr(), piece.sizes(), at::kByte).copy_(piece);
  // A byte other than 0 and 1 is no valid bool.
  return dtype == at::kBool ? result.view(at::kByte).ne(0) : result;
}

}  // namespace tessera::detail::pt2
