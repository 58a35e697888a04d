#include "apps/http/route.h"

#include <nlohmann/json.hpp>

namespace tiffin::http {

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json json_of(const Problem& failure) {
  return {{"error", {{"code", int{failure.status}}, {"message", failure.message}}}};
}

Response json_response(const Json& value, StatusCode status) {
  return {status, "application/json", json_text(value) + "\n"};
}

std::string event(std::string_view name, const Json& data) {
  return fmt::format("event: {}\ndata: {}\n\n", name, json_text(data));
}

}  // namespace tiffin::http
