#include "apps/http/route.h"

#include <nlohmann/json.hpp>

namespace tiffin::http {

std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json json_of(const Problem& failure) {
  return {{"error", {{"code", int{failure.status}}, {"message", failure.message}}}};
}

Response json_response(const Json& value, StatusCode status) {
  return {status, "application/json", dump_json(value) + "\n"};
}

std::string format_event(std::string_view name, const Json& data) {
  return fmt::format("event: {}\ndata: {}\n\n", name, dump_json(data));
}

}  // namespace tiffin::http
