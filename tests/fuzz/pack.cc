// The fuzz target for what a node reads from an object store.
#include <cstring>

#include "fuzz.h"
#include "protocol/s3/replies.h"
#include "server/object_store/pack_format.h"
#include "util/kernels/hash.h"

namespace tiffin::fuzz {
namespace {

namespace packs = object_store;

const packs::PackName& pack_name() {
  static const packs::PackName name{1, {packs::digest_of("fuzz"), 3}, 2, 4};
  return name;
}

// The first compresses, and the second is too short for that.
std::vector<std::byte> packed_value(char key) {
  return std::vector<std::byte>(key == 'a' ? 3000 : 20, static_cast<std::byte>(key));
}

Seeds pack_seeds() {
  packs::PackBuilder pack("fuzz", pack_name().scope, 2, 3020);
  for (const char key : {'a', 'b'})
    pack.add({{key}, std::nullopt, packed_value(key).size(), 2}, packed_value(key));
  return {std::string(pack.finish()), pack_name().format(),
          "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>t"
          "</NextContinuationToken><Contents><Key>p/k</Key><Size>1</Size><ETag>&quot;e&quot;</ETag>"
          "</Contents></ListBucketResult>",
          "<Error><Code>SlowDown</Code><Region>r</Region></Error>"};
}

void run_pack(std::string_view input) {
  s3::parse_list_page(input, "p/");
  s3::parse_error(input);
  if (const auto name = packs::PackName::parse(input))
    check(name->format() == input, "a pack has only one name");

  // A valid checksum lets the input reach the checks behind it.
  std::string head(input.substr(0, pack_name().head_bytes()));
  if (head.size() < pack_name().head_bytes()) return;
  const std::uint64_t checksum = kernels::hash(std::as_bytes(std::span(head)).subspan(16), 0);
  std::memcpy(&head[8], &checksum, sizeof checksum);
  const auto table = packs::parse_table(head, pack_name(), input.size());
  if (!table) return;
  input.remove_prefix(head.size());
  for (const packs::TableEntry& entry : *table) {
    const std::string_view record = input.substr(0, entry.record_bytes);
    input.remove_prefix(entry.record_bytes);
    check(packs::describe_record(record).has_value(), "a valid table's records have headers");
    std::vector<std::byte> value(std::min<std::uint64_t>(entry.size, kMiB));
    if (packs::decode_record(record, packs::Fingerprinter(pack_name().scope)(entry.key), value))
      check(value == packed_value(entry.key[0]), "a verified block is the one that was packed");
  }
}

}  // namespace

std::vector<Target> pack_targets() { return {{"pack", run_pack, pack_seeds, 20'000}}; }

}  // namespace tiffin::fuzz
