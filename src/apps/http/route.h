// What a handler is given, and what it returns.
#pragma once

#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "apps/http/caller.h"

namespace tiffin::http {

using Json = nlohmann::json;

struct FormPart {
  std::string name;
  std::string file_name;
  std::string content_type;
  std::string content;
};

struct Request {
  std::string id;  // What stood in the path for "{id}".
  std::map<std::string, std::string> query;
  std::string body;
  std::optional<std::vector<FormPart>> form;  // In place of the body, if that is multipart.
  Caller caller;
};

struct Response {
  StatusCode status = kOk;
  std::string content_type;
  std::string body;
  // If set, it gives the body piece by piece, and an empty piece at the end. It may block.
  std::function<std::string()> stream;
  std::map<std::string, std::string> headers;
};

struct Route {
  std::string method;
  std::string path;  // May end in "{id}".
  // Runs on the connection's own thread.
  std::function<Outcome<Response>(const Request&)> handler;
  bool needs_token = true;
};

// Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value);
Json json_of(const Problem& failure);
Response json_response(const Json& value, StatusCode status = kOk);
// One server-sent event.
std::string event(std::string_view name, const Json& data);

}  // namespace tiffin::http
