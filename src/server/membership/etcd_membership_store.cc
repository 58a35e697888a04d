// Implements MembershipStore on etcd. docs/reference/formats.md lists the keys.
#include <openssl/evp.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/membership/etcd_client.h"
#include "server/membership/membership_store.h"
#include "util/errors.h"

namespace tiffin::membership {
namespace {

using Json = nlohmann::json;
constexpr std::chrono::seconds kRequestTimeout{3};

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
std::int64_t int_field(const Json& object, const char* name) {
  return std::stoll(object.value(name, "0"));
}

std::string digests_to_text(const std::set<std::uint64_t>& digests) {
  const std::vector<std::uint64_t> words(digests.begin(), digests.end());
  return to_base64({reinterpret_cast<const char*>(words.data()), words.size() * sizeof words[0]});
}

std::set<std::uint64_t> digests_from_text(const std::string& text) {
  const std::string bytes = from_base64(text);
  std::vector<std::uint64_t> words(bytes.size() / sizeof(std::uint64_t));
  bytes.copy(reinterpret_cast<char*>(words.data()), words.size() * sizeof words[0]);
  return {words.begin(), words.end()};
}

Json to_json(const NodeRecord& record) {
  Json namespaces = Json::array();
  for (const auto& [name, kind, salt] : record.invalidated_namespaces) {
    namespaces.push_back(kind == NamespaceSet::Kind::kOne
                             ? Json(to_base64(name))
                             : Json{{"within", to_base64(name)}, {"salt", to_base64(salt)}});
  }
  Json value{{"run", record.disk_run_id},
             {"incarnation", record.incarnation},
             {"stale_names", record.has_unlisted_writes},
             {"void_names", record.ran_outside_cluster},
             {"void_all", record.all_suspect},
             {"void_spaces", namespaces},
             {"etcd_id", record.etcd_id},
             {"recreated", record.recreated},
             {"awaits_witnesses", record.awaits_witnesses},
             {"amendments", record.edit_stamp.count},
             {"amendment_id", record.edit_stamp.id},
             {"address", record.address}};
  if (record.missed) {
    value["writers"] = record.missed->writers;
    value["written"] = digests_to_text(record.missed->written);
    value["replaced"] = digests_to_text(record.missed->replaced);
  }
  return value;
}

NodeRecord record_from_json(const Json& value, std::int64_t revision) {
  NodeRecord record{value.at("run"),
                    value.at("incarnation"),
                    value.at("stale_names"),
                    value.at("void_names"),
                    value.at("void_all"),
                    {},
                    revision};
  for (const Json& ns : value.at("void_spaces")) {
    NamespaceSet& set = record.invalidated_namespaces.emplace_back();
    set.name = from_base64(ns.is_object() ? ns.at("within") : ns);
    if (!ns.is_object()) continue;
    set.salt = from_base64(ns.at("salt"));
    set.kind = set.salt.empty() ? NamespaceSet::Kind::kNested : NamespaceSet::Kind::kSalt;
  }
  if (value.contains("writers")) {
    record.missed = {value.at("writers").get<decltype(MissedWrites::writers)>(),
                     digests_from_text(value.at("written")),
                     digests_from_text(value.at("replaced"))};
  }
  record.etcd_id = value.value("etcd_id", std::uint64_t{0});
  record.recreated = value.value("recreated", false);
  record.awaits_witnesses = value.value("awaits_witnesses", false);
  record.address = value.value("address", "");
  // The first release does not count edits. A revision exceeds every earlier count, so a record
  // that it has rewritten does not look rolled back.
  record.edit_stamp = {value.value("amendments", static_cast<std::uint64_t>(revision)),
                       value.value("amendment_id", std::uint64_t{0})};
  return record;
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

class EtcdMembershipStore final : public MembershipStore {
 public:
  EtcdMembershipStore(std::unique_ptr<EtcdClient> client, const std::string& cluster)
      : client_(std::move(client)),
        root_("/tiffin/" + cluster),
        changed_key_(root_ + "/changed"),
        members_prefix_(root_ + "/members/"),
        records_prefix_(root_ + "/notes/") {}

  Result<Snapshot> read() override {
    return call("/v3/kv/range", all_keys(), kRequestTimeout, [&](const Json& response) {
      const Summary summary = summary_of(response);
      Snapshot snapshot{.revision = summary.revision,
                        .version = summary.version,
                        .etcd_id = std::stoull(response.at("header").value("cluster_id", "0"))};
      if (!response.contains("kvs")) return snapshot;
      // Iterate in place: copying JSON recurses as deep as the response nests.
      for (const Json& pair : response.at("kvs")) {
        const std::string key = from_base64(pair.at("key"));
        const auto value = [&] { return Json::parse(from_base64(pair.at("value"))); };
        if (key.starts_with(members_prefix_)) {
          const Json member = value();
          snapshot.members.push_back(
              {key.substr(members_prefix_.size()), member.at("incarnation"), member.at("address"),
               member.at("host"), member.at("release"), member.value("socket", ""),
               member.value("memory_bytes", std::uint64_t{0}), member.value("label", ""),
               member.value("process_id", std::uint64_t{0})});
        } else if (key.starts_with(records_prefix_)) {
          snapshot.node_records[key.substr(records_prefix_.size())] =
              record_from_json(value(), int_field(pair, "mod_revision"));
        }
      }
      return snapshot;
    });
  }

  Result<std::int64_t> revision(std::chrono::milliseconds timeout) override {
    return call("/v3/kv/range", {{"key", to_base64(changed_key_)}}, timeout,
                [](const Json& response) { return int_field(response.at("header"), "revision"); });
  }

  Result<Summary> read_summary() override {
    Json first_key = all_keys();
    first_key["limit"] = 1;
    return call("/v3/kv/range", first_key, kRequestTimeout, summary_of);
  }

  Result<bool> register_member(const Member& member, const NodeRecord& record,
                               std::chrono::seconds liveness) override {
    TIFFIN_LET(lease, call("/v3/lease/grant", {{"TTL", liveness.count()}}, kRequestTimeout,
                           [](const Json& response) {
                             return std::stoll(response.at("ID").get<std::string>());
                           }));
    // Store the lease first: the transaction may succeed even if its response is lost.
    lease_ = lease;
    const Json member_value{{"incarnation", member.incarnation},
                            {"address", member.address},
                            {"host", member.host},
                            {"release", member.release},
                            {"socket", member.socket},
                            {"memory_bytes", member.memory_bytes},
                            {"label", member.label},
                            {"process_id", member.process_id}};
    return transact({has_revision(records_prefix_ + member.name, "EQUAL", record.revision)},
                    {put(members_prefix_ + member.name, member_value, lease),
                     put(records_prefix_ + member.name, to_json(record))});
  }

  Result<Renewal> renew(std::chrono::milliseconds timeout) override {
    return call(
        "/v3/lease/keepalive", {{"ID", std::to_string(lease_)}}, timeout, [](const Json& response) {
          const Json& result = response.at("result");
          return Renewal{int_field(result, "TTL") > 0, int_field(result.at("header"), "revision")};
        });
  }

  Status deregister() override {
    return call("/v3/lease/revoke", {{"ID", std::to_string(lease_)}}, std::chrono::seconds(1),
                [](const Json& /*response*/) { return std::monostate(); });
  }

  Result<bool> update_record(const std::string& name, const NodeRecord& record,
                             bool is_member) override {
    return transact(conditions_for(name, record, is_member),
                    {put(records_prefix_ + name, to_json(record))});
  }

  Result<bool> delete_record(const std::string& name, const NodeRecord& record) override {
    const Json removal{{"request_delete_range", {{"key", to_base64(records_prefix_ + name)}}}};
    return transact(conditions_for(name, record, false), {removal});
  }

 private:
  Json all_keys() const {
    return {{"key", to_base64(root_ + '/')}, {"range_end", to_base64(root_ + '0')}};
  }

  // Every transaction writes `changed_key_`, which sorts first in the range.
  static Summary summary_of(const Json& range) {
    Summary summary{{.key_count = int_field(range, "count")},
                    int_field(range.at("header"), "revision")};
    if (range.contains("kvs") && !range.at("kvs").empty())
      summary.version.last_write = int_field(range.at("kvs").at(0), "mod_revision");
    return summary;
  }

  std::vector<Json> conditions_for(const std::string& name, const NodeRecord& record,
                                   bool is_member) const {
    return {has_revision(records_prefix_ + name, "EQUAL", record.revision),
            has_revision(members_prefix_ + name, is_member ? "GREATER" : "EQUAL", 0)};
  }

  Result<bool> transact(const std::vector<Json>& conditions, std::vector<Json> changes) {
    changes.push_back(put(changed_key_, Json::object()));
    return call("/v3/kv/txn", {{"compare", conditions}, {"success", changes}}, kRequestTimeout,
                [](const Json& response) { return response.value("succeeded", false); });
  }

  template <class Parse>
  Result<std::invoke_result_t<Parse, const Json&>> call(std::string_view path, const Json& request,
                                                        std::chrono::milliseconds timeout,
                                                        Parse parse) {
    TIFFIN_LET(response, client_->post(path, request.dump(), timeout));
    try {
      return parse(Json::parse(response));
    } catch (const std::exception&) {
      return fail(Code::kUnavailable,
                  "cannot parse etcd's response: {}; check its health, and that only Tiffin "
                  "writes under {}/",
                  printable(response.substr(0, 200)), root_);
    }
  }

  std::unique_ptr<EtcdClient> client_;
  std::string root_;
  std::string changed_key_;
  std::string members_prefix_;
  std::string records_prefix_;
  std::atomic<std::int64_t> lease_ = 0;
};

}  // namespace

Result<std::unique_ptr<MembershipStore>> make_etcd_membership_store(const EtcdOptions& options,
                                                                    const std::string& cluster) {
  constexpr std::size_t kMaxNameBytes = 64;
  const auto is_allowed = [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '-' || character == '_' || character == '.';
  };
  if (cluster.empty() || cluster.size() > kMaxNameBytes ||
      !std::ranges::all_of(cluster, is_allowed)) {
    return invalid("'{}' cannot name a cluster; use 1 to {} letters, digits, '.', '-' and '_'",
                   printable(cluster), kMaxNameBytes);
  }
  TIFFIN_LET(client, EtcdClient::create(options));
  return std::unique_ptr<MembershipStore>(
      std::make_unique<EtcdMembershipStore>(std::move(client), cluster));
}

}  // namespace tiffin::membership
