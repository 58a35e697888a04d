#include "apps/rag/reports.h"

#include <array>
#include <nlohmann/json.hpp>

#include "apps/rag/record_store.h"

namespace tiffin::rag {
namespace {

constexpr std::string_view kReportsNamespace = "tiffin-reports";

ConnectorReport parse_report(std::string_view text) try {
  const auto report = http::Json::parse(text);
  const http::Json& fallback = report.at("fallback");
  return {report.at("mode"),
          fallback.is_null() ? "" : fallback.get<std::string>(),
          report.at("reused_tokens"),
          report.at("document_tokens"),
          {report.at("namespace"), report.at("keys"), report.at("preamble_keys")},
          /*has_arrived=*/true};
} catch (const http::Json::exception&) {
  return {"exact", "the engine's report is malformed; give it the same release of Tiffin"};
}

}  // namespace

http::Outcome<ConnectorReport> receive_report(const Client& store, const std::string& name,
                                              std::chrono::seconds timeout,
                                              const http::Caller& caller) {
  TIFFIN_LET(reports, store.in_namespace(kReportsNamespace));
  const Status arrived = reports.wait(std::array<std::string_view, 1>{name},
                                      {.timeout = timeout, .stop = caller.stopping});
  TIFFIN_TRY(caller.ignoring_disconnect().check());
  if (!arrived.ok() && arrived.error().code != Code::kTimeout) return arrived.error();
  TIFFIN_LET(view, reports.view(name));
  if (!view) {
    return ConnectorReport{
        "exact",
        "the engine sent no report, so it does not run Tiffin's connector on this node; "
        "give the connector this node's socket as its address"};
  }
  ConnectorReport report = parse_report(as_text(*view));
  // If the removal fails, the report is eventually evicted.
  std::ignore = reports.remove(name, true);
  return report;
}

}  // namespace tiffin::rag
