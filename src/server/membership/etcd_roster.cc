// Implements MembershipStore on etcd. docs/formats.md lists the keys.
#include <openssl/evp.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/membership/etcd_client.h"
#include "server/membership/roster.h"
#include "util/errors.h"

namespace tiffin::roster {
namespace {

using Json = nlohmann::json;
constexpr std::chrono::seconds kPatience{3};

std::string to_base64(std::string_view bytes) {
  std::string text(((bytes.size() + 2) / 3 * 4) + 1, '\0');
  text.resize(static_cast<std::size_t>(::EVP_EncodeBlock(
      reinterpret_cast<unsigned char*>(text.data()),
      reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size()))));
  return text;
}

std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  const int size = ::EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                     reinterpret_cast<const unsigned char*>(text.data()),
                                     static_cast<int>(text.size()));
  bytes.resize(static_cast<std::size_t>(std::max<long>(0, size - std::ranges::count(text, '='))));
  return bytes;
}

// etcd's JSON gateway encodes 64-bit numbers as strings, and omits those that are zero.
std::int64_t number_in(const Json& object, const char* name) {
  return std::stoll(object.value(name, "0"));
}

std::string digests_to_text(const std::set<std::uint64_t>& digests) {
  const std::vector<std::uint64_t> words(digests.begin(), digests.end());
  return to_base64({reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]});
}

std::set<std::uint64_t> digests_in(const std::string& text) {
  const std::string bytes = from_base64(text);
  std::vector<std::uint64_t> words(bytes.size() / sizeof(std::uint64_t));
  bytes.copy(reinterpret_cast<char*>(words.data()), words.size() * sizeof words[0]);
  return {words.begin(), words.end()};
}

Json to_json(const Note& note) {
  Json spaces = Json::array();
  for (const std::string& space : note.void_spaces) spaces.push_back(to_base64(space));
  Json value{{"run", note.run},
             {"incarnation", note.incarnation},
             {"stale_names", note.stale_names},
             {"void_names", note.void_names},
             {"void_all", note.void_all},
             {"void_spaces", spaces},
             {"etcd_id", note.etcd_id},
             {"recreated", note.recreated},
             {"amendments", note.amendment.count},
             {"amendment_id", note.amendment.id}};
  if (note.missed) {
    value["writers"] = note.missed->writers;
    value["written"] = digests_to_text(note.missed->written);
    value["replaced"] = digests_to_text(note.missed->replaced);
  }
  return value;
}

Note note_of(const Json& value, std::int64_t revision) {
  Note note{value.at("run"),
            value.at("incarnation"),
            value.at("stale_names"),
            value.at("void_names"),
            value.at("void_all"),
            {},
            revision};
  for (const Json& space : value.at("void_spaces")) note.void_spaces.push_back(from_base64(space));
  if (value.contains("writers")) {
    note.missed = {value.at("writers").get<decltype(MissedWrites::writers)>(),
                   digests_in(value.at("written")), digests_in(value.at("replaced"))};
  }
  note.etcd_id = value.value("etcd_id", std::uint64_t{0});
  note.recreated = value.value("recreated", false);
  // The first release does not count edits. A revision exceeds every earlier count, so a record
  // that it has rewritten does not look rolled back.
  note.amendment = {value.value("amendments", static_cast<std::uint64_t>(revision)),
                    value.value("amendment_id", std::uint64_t{0})};
  return note;
}

Json put(const std::string& key, const Json& value, std::int64_t lease = 0) {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return {
      {"request_put",
       {{"key", to_base64(key)}, {"value", to_base64(text)}, {"lease", std::to_string(lease)}}}};
}

Json has_revision(const std::string& key, const char* relation, std::int64_t revision) {
  return {{"key", to_base64(key)},
          {"target", "MOD"},
          {"result", relation},
          {"mod_revision", std::to_string(revision)}};
}

class EtcdRoster final : public Roster {
 public:
  EtcdRoster(std::unique_ptr<EtcdClient> client, const std::string& cluster)
      : client_(std::move(client)),
        root_("/tiffin/" + cluster),
        changed_(root_ + "/changed"),
        members_(root_ + "/members/"),
        notes_(root_ + "/notes/") {}

  Result<Snapshot> read() override {
    return call("/v3/kv/range", all_keys(), kPatience, [&](const Json& answer) {
      const Summary summary = summary_of(answer);
      Snapshot snapshot{.revision = summary.revision,
                        .version = summary.version,
                        .etcd_id = std::stoull(answer.at("header").value("cluster_id", "0"))};
      if (!answer.contains("kvs")) return snapshot;
      // Iterate in place: copying JSON recurses as deep as the response nests.
      for (const Json& pair : answer.at("kvs")) {
        const std::string key = from_base64(pair.at("key"));
        const auto value = [&] { return Json::parse(from_base64(pair.at("value"))); };
        if (key.starts_with(members_)) {
          const Json member = value();
          snapshot.members.push_back(
              {key.substr(members_.size()), member.at("incarnation"), member.at("address"),
               member.at("host"), member.at("release"), member.value("socket", ""),
               member.value("memory_bytes", std::uint64_t{0}), member.value("label", "")});
        } else if (key.starts_with(notes_)) {
          snapshot.notes[key.substr(notes_.size())] =
              note_of(value(), number_in(pair, "mod_revision"));
        }
      }
      return snapshot;
    });
  }

  Result<std::int64_t> revision(std::chrono::milliseconds patience) override {
    return call("/v3/kv/range", {{"key", to_base64(changed_)}}, patience,
                [](const Json& answer) { return number_in(answer.at("header"), "revision"); });
  }

  Result<Summary> summarize() override {
    Json first_key = all_keys();
    first_key["limit"] = 1;
    return call("/v3/kv/range", first_key, kPatience, summary_of);
  }

  Result<bool> enrol(const Member& member, const Note& note,
                     std::chrono::seconds liveness) override {
    TIFFIN_LET(lease, call("/v3/lease/grant", {{"TTL", liveness.count()}}, kPatience,
                           [](const Json& answer) {
                             return std::stoll(answer.at("ID").get<std::string>());
                           }));
    // Store the lease first: the transaction may succeed even if its response is lost.
    lease_ = lease;
    const Json listing{{"incarnation", member.incarnation},
                       {"address", member.address},
                       {"host", member.host},
                       {"release", member.release},
                       {"socket", member.socket},
                       {"memory_bytes", member.memory_bytes},
                       {"label", member.label}};
    return transact(
        {has_revision(notes_ + member.name, "EQUAL", note.revision)},
        {put(members_ + member.name, listing, lease), put(notes_ + member.name, to_json(note))});
  }

  Result<Renewal> renew(std::chrono::milliseconds patience) override {
    return call(
        "/v3/lease/keepalive", {{"ID", std::to_string(lease_)}}, patience, [](const Json& answer) {
          const Json& result = answer.at("result");
          return Renewal{number_in(result, "TTL") > 0, number_in(result.at("header"), "revision")};
        });
  }

  Status resign() override {
    return call("/v3/lease/revoke", {{"ID", std::to_string(lease_)}}, std::chrono::seconds(1),
                [](const Json& /*response*/) { return std::monostate(); });
  }

  Result<bool> amend(const std::string& name, const Note& note, bool listed) override {
    return transact(guards(name, note, listed), {put(notes_ + name, to_json(note))});
  }

  Result<bool> forget(const std::string& name, const Note& note) override {
    const Json removal{{"request_delete_range", {{"key", to_base64(notes_ + name)}}}};
    return transact(guards(name, note, false), {removal});
  }

 private:
  Json all_keys() const {
    return {{"key", to_base64(root_ + '/')}, {"range_end", to_base64(root_ + '0')}};
  }

  // Every transaction writes `changed_key_`, which sorts first in the range.
  static Summary summary_of(const Json& range) {
    Summary summary{{.keys = number_in(range, "count")}, number_in(range.at("header"), "revision")};
    if (range.contains("kvs") && !range.at("kvs").empty())
      summary.version.last_write = number_in(range.at("kvs").at(0), "mod_revision");
    return summary;
  }

  std::vector<Json> guards(const std::string& name, const Note& note, bool listed) const {
    return {has_revision(notes_ + name, "EQUAL", note.revision),
            has_revision(members_ + name, listed ? "GREATER" : "EQUAL", 0)};
  }

  Result<bool> transact(const std::vector<Json>& conditions, std::vector<Json> changes) {
    changes.push_back(put(changed_, Json::object()));
    return call("/v3/kv/txn", {{"compare", conditions}, {"success", changes}}, kPatience,
                [](const Json& answer) { return answer.value("succeeded", false); });
  }

  template <class Parse>
  Result<std::invoke_result_t<Parse, const Json&>> call(std::string_view path, const Json& request,
                                                        std::chrono::milliseconds patience,
                                                        Parse parse) {
    TIFFIN_LET(answer, client_->post(path, request.dump(), patience));
    try {
      return parse(Json::parse(answer));
    } catch (const std::exception&) {
      return fail(Code::kUnavailable,
                  "cannot parse etcd's response: {}; check its health, and that only Tiffin "
                  "writes under {}/",
                  printable(answer.substr(0, 200)), root_);
    }
  }

  std::unique_ptr<EtcdClient> client_;
  std::string root_;
  std::string changed_;
  std::string members_;
  std::string notes_;
  std::atomic<std::int64_t> lease_ = 0;
};

}  // namespace

Result<std::unique_ptr<Roster>> make_etcd_roster(const EtcdOptions& options,
                                                 const std::string& cluster) {
  constexpr std::size_t kMaxNameBytes = 64;
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  if (cluster.empty() || cluster.size() > kMaxNameBytes ||
      !std::ranges::all_of(cluster, is_allowed)) {
    return invalid("'{}' cannot name a cluster; use 1 to {} letters, digits, '.', '-' and '_'",
                   printable(cluster), kMaxNameBytes);
  }
  TIFFIN_LET(client, EtcdClient::create(options));
  return std::unique_ptr<Roster>(std::make_unique<EtcdRoster>(std::move(client), cluster));
}

}  // namespace tiffin::roster
