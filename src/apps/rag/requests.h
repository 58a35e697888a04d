// Parses and validates the requests to the document service.
#pragma once

#include <nlohmann/json.hpp>

#include "apps/http/route.h"

namespace tiffin::rag {

struct Upload {
  std::string title;
  std::string text;
};

struct Question {
  std::vector<std::string> document_ids;
  std::string task;
  std::string mode = "exact";
  std::optional<double> share;
  bool uses_cache = true;
  bool streams = false;
  http::Json sampling;  // The validated `gen_params`, which are passed on to the engine.
};

struct ListRange {
  std::size_t offset = 0;
  std::size_t limit = 0;
};

http::Outcome<Upload> read_upload(const http::Request& request);
http::Outcome<Question> read_question(const http::Request& request);
http::Outcome<ListRange> read_list_range(const http::Request& request);

}  // namespace tiffin::rag
