// Prints the results of `tiffin doctor` as text or JSON.
#pragma once

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "apps/doctor/doctor.h"
#include "util/errors.h"

namespace tiffin::cli {

// Returns an error if any check failed.
inline Status print_findings(const doctor::Findings& findings, bool json) {
  constexpr std::array kLevels{"ok", "note", "warning", "failure"};
  nlohmann::json rows = nlohmann::json::array();
  for (const auto& [check, level, text, remedy] : findings) {
    const char* const level_name = kLevels.at(static_cast<std::size_t>(level));
    rows.push_back(
        {{"check", check}, {"level", level_name}, {"finding", text}, {"remedy", remedy}});
    if (json) continue;
    fmt::print("{:<9}{:<12}{}\n", level_name, check, text);
    if (!remedy.empty()) fmt::print("{:<21}-> {}\n", "", remedy);
  }
  const auto failures =
      std::ranges::count(findings, doctor::Level::kFailure, &doctor::Finding::level);
  if (json) {
    const nlohmann::json report{{"ok", failures == 0}, {"findings", rows}};
    fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  }
  std::fflush(stdout);
  if (failures == 0) return {};
  return fail(Code::kUnavailable, "{} of {} checks failed", failures, findings.size());
}

}  // namespace tiffin::cli
