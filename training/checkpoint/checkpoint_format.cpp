#include <set>

#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/pieces.h>
#include <tessera/runtime/support/values.h>
#include <tessera/training/checkpoint/checkpoint_format.h>
#include <tessera/training/checkpoint/fingerprint.h>

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 2;
const char* const kManifest = "checkpoint.json";

std::string hex_checksum(std::string_view bytes) {
  return in_hex(checksum_of(bytes));
}

Path rank_file(const Path& folder, int64_t rank, const char* extension) {
  return folder / fmt::format("rank-{:05}.{}", rank, extension);
}

void write_document(const Path& path, const std::string& id, const Json& content) {
  const Json document{{"format_version", kFormatVersion},
                      {"id", id},
                      {"checksum", hex_checksum(id + content.dump())},
                      {"content", content}};
  write_synced(path, document.dump() + "\n");
}

/// The id of its save, and its content.
std::pair<std::string, Json> read_document(const Path& path) {
  auto document = read_json(path);
  const auto version = document["format_version"];
  TESSERA_CHECK(version == 1 || version == kFormatVersion,
                "{}: the format version is {}, but this Tessera reads versions 1 to {}.",
                path.string(), version.dump(), kFormatVersion);
  const auto id = document["id"].is_string() ? document["id"].get<std::string>() : "";
  TESSERA_CHECK(document["checksum"] == hex_checksum(id + document["content"].dump()),
                "{} does not match its checksum.", path.string());
  return {id, std::move(document["content"])};
}

Json to_json(const Region& region) {
  auto dims = Json::array();
  for (const auto& set : region) {
    auto& intervals = dims.emplace_back(Json::array());
    for (const auto& interval : set) {
      intervals.push_back({interval.begin, interval.end});
    }
  }
  return dims;
}

Region region_from(const Json& dims) {
  Region region;
  for (const auto& intervals : dims) {
    auto& set = region.emplace_back();
    for (const auto& interval : intervals) {
      const Interval next{interval.at(0), interval.at(1)};
      TESSERA_CHECK(next.begin >= (set.empty() ? 0 : set.back().end),
                    "a region's intervals are out of order.");
      append(set, next);
    }
  }
  return region;
}

}  // namespace

Manifest read_manifest(const Path& folder) {
  const auto [id, content] = read_document(folder / kManifest);
  return {{content.at("step"), content.at("notes")},
          content.at("ranks"),
          content.at("shapes"),
          id,
          content.value("run", ""),
          content.value("keep", int64_t{0})};
}

void write_manifest(const Path& folder, const Manifest& manifest) {
  write_document(folder / kManifest, manifest.id,
                 {{"step", manifest.info.step},
                  {"run", manifest.run},
                  {"keep", manifest.keep},
                  {"notes", manifest.info.notes},
                  {"ranks", manifest.ranks},
                  {"shapes", manifest.shapes}});
}

void write_pieces(const Path& folder, int64_t rank, const std::string& id,
                  const std::map<std::string, Piece>& pieces) {
  std::vector<SafetensorsWriter::Entry> entries;
  auto index = Json::object();
  for (const auto& [name, piece] : pieces) {
    if (!piece.values.defined()) {
      index[name] = {{"region", to_json(piece.region)}, {"zeros", true}};
      continue;
    }
    entries.push_back({name, piece.values.scalar_type(), piece.values.sizes().vec()});
    index[name] = {{"region", to_json(piece.region)},
                   {"dtype", c10::toString(piece.values.scalar_type())},
                   {"checksum", hex_checksum(bytes_of(piece.values))}};
  }
  SafetensorsWriter writer(rank_file(folder, rank, "safetensors"), entries, {{"id", id}});
  for (const auto& entry : entries) {
    writer.write(pieces.at(entry.name).values);
  }
  writer.sync();
  write_document(rank_file(folder, rank, "json"), id, index);
}

bool has_only_its_files(const Path& folder, const Manifest& manifest) {
  std::set<Path> own{folder / kManifest};
  for (int64_t rank = 0; rank < manifest.ranks; ++rank) {
    own.insert({rank_file(folder, rank, "json"), rank_file(folder, rank, "safetensors")});
  }
  return std::ranges::all_of(std::filesystem::directory_iterator(folder),
                             [&](const auto& entry) { return own.contains(entry.path()); });
}

CheckpointReader::CheckpointReader(Path folder)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {}

void CheckpointReader::find(const std::map<std::string, Region>& wanted, int64_t likely_rank) {
  Missing missing;
  for (const auto& [name, region] : wanted) {
    if (const int64_t elements = product(sizes_of(region)); elements > 0) {
      missing[name] = {region, elements};
    }
  }
  // Searches the likeliest files first. A replicated shard was saved by its first replica, which is
  // rank 0 or a rank a little below this one.
  const auto visit = [&](int64_t rank) {
    if (rank < manifest_.ranks && !missing.empty()) {
      search_rank(rank, missing);
    }
  };
  visit(likely_rank);
  if (likely_rank > 0) {
    visit(0);
  }
  for (int64_t rank = likely_rank - 1; rank > 0; --rank) {
    visit(rank);
  }
  for (int64_t rank = likely_rank + 1; rank < manifest_.ranks && !missing.empty(); ++rank) {
    visit(rank);
  }
  TESSERA_CHECK(missing.empty(), "{}: a part of {} is in no file.", folder_.string(),
                missing.begin()->first);
}

void CheckpointReader::search_rank(int64_t rank, Missing& missing) {
  const auto [id, index] = read_document(rank_file(folder_, rank, "json"));
  TESSERA_CHECK(id == manifest_.id, "{} is from another save than the {} beside it.",
                rank_file(folder_, rank, "json").string(), kManifest);
  const auto path = rank_file(folder_, rank, "safetensors");
  const SafetensorsFile* file = nullptr;
  for (const auto& item : index.items()) {
    const auto& name = item.key();
    const auto found = missing.find(name);
    if (found == missing.end()) {
      continue;
    }
    auto& [wanted, elements] = found->second;
    const auto region = region_from(item.value().at("region"));
    const auto check_fits = [&](bool fits) {
      TESSERA_CHECK(fits, "{}: {} is missing, or has the wrong shape or dtype.", path.string(),
                    name);
    };
    check_fits(region.size() == wanted.size());
    const int64_t shared = product(sizes_of(intersect(region, wanted)));
    if (shared == 0) {
      continue;
    }
    if (item.value().contains("zeros")) {
      pieces_[name].push_back({region, nullptr});
    } else {
      file = file != nullptr ? file : &files_.emplace_back(path);
      const auto stored = file->tensors.find(name);
      check_fits(stored != file->tensors.end() && stored->second.sizes == sizes_of(region) &&
                 item.value().at("dtype") == c10::toString(stored->second.dtype));
      TESSERA_CHECK(item.value().at("checksum") == hex_checksum(stored->second.bytes),
                    "{}: {} does not match its checksum.", path.string(), name);
      file->file.drop_pages(stored->second.bytes);
      pieces_[name].push_back({region, file});
    }
    elements -= shared;
    if (elements == 0) {
      missing.erase(found);
    }
  }
}

std::optional<at::ScalarType> CheckpointReader::dtype(const std::string& name) const {
  if (const auto found = pieces_.find(name); found != pieces_.end()) {
    for (const auto& piece : found->second) {
      if (piece.file != nullptr) {
        return piece.file->tensors.at(name).dtype;
      }
    }
  }
  return std::nullopt;
}

at::Tensor CheckpointReader::read(const std::string& name, const Region& region) const {
  if (product(sizes_of(region)) == 0) {
    return at::empty({0});
  }
  auto values = at::empty(sizes_of(region), dtype(name).value_or(at::kBool));
  for (const auto& piece : pieces_.at(name)) {
    const auto shared = intersect(piece.region, region);
    PieceWriter writer;
    const auto target = writer.target(values, locate(shared, region));
    if (piece.file == nullptr) {
      target.zero_();
    } else {
      const auto& stored = piece.file->tensors.at(name);
      target.copy_(stored.read(locate(shared, piece.region)).view(target.sizes()));
      piece.file->file.drop_pages(stored.bytes);
    }
    writer.finish();
  }
  return values;
}

}  // namespace tessera::detail
