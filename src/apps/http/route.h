// The request, response and route types of HTTP handlers, and helpers that produce JSON.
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
  std::string id;  // The part of the path that matched "{id}".
  std::map<std::string, std::string> query;
  std::string body;
  std::optional<std::vector<FormPart>> form;  // Replaces `body` for a multipart request.
  Caller caller;
};

struct Response {
  StatusCode status = kOk;
  std::string content_type;
  std::string body;
  // If set, each call returns the next chunk of the body, or an empty one at the end. It may block.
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
std::string dump_json(const Json& value);
Json json_of(const Problem& failure);
Response json_response(const Json& value, StatusCode status = kOk);
// Formats one server-sent event.
std::string format_event(std::string_view name, const Json& data);

}  // namespace tiffin::http
