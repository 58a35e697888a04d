#include "apps/rag/requests.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <span>

#include "apps/rag/text.h"
#include "util/sizes.h"

namespace tiffin::rag {
namespace {

using http::Json;

constexpr std::size_t kMaxTextBytes = 4 * kMiB;
constexpr std::size_t kMaxTitleBytes = 1024;
constexpr std::size_t kMaxDocumentsInPrompt = 1024;
constexpr std::size_t kMaxStops = 16;
constexpr std::size_t kMaxListed = 1000;

// Describes a field of a JSON object. A null field counts as absent.
struct FieldSpec {
  std::string_view name;
  std::string_view expected;
  bool (*accepts)(const Json&);
  bool is_required = false;
};

bool is_text(const Json& value) { return value.is_string(); }
bool is_bool(const Json& value) { return value.is_boolean(); }

template <int kMin, int kMax>
bool is_number(const Json& value) {
  return value.is_number() && value.get<double>() >= kMin && value.get<double>() <= kMax;
}

template <int kMin>
bool is_integer(const Json& value) {
  return value.is_number_integer() && is_number<kMin, INT32_MAX>(value);
}

template <std::size_t kMax>
bool is_text_list(const Json& value) {
  return value.is_array() && value.size() <= kMax &&
         std::all_of(value.begin(), value.end(), is_text);
}

constexpr FieldSpec kUploadFields[] = {
    {"title", "a string", is_text},
    {"text", "a string", is_text, true},
};

constexpr FieldSpec kQuestionFields[] = {
    {"doc_ids", "a list of up to 1,024 ids", is_text_list<kMaxDocumentsInPrompt>, true},
    {"task", "a string", is_text, true},
    {"mode", "'exact', 'repair' or 'fast'",
     [](const Json& mode) { return mode == "exact" || mode == "repair" || mode == "fast"; }},
    {"share", "a number from 0 to 1", is_number<0, 1>},
    {"use_kv_cache", "true or false", is_bool},
    {"stream", "true or false", is_bool},
    {"gen_params", "an object", [](const Json& value) { return value.is_object(); }},
};

constexpr FieldSpec kSamplingFields[] = {
    {"max_tokens", "a whole number from 1", is_integer<1>},
    {"temperature", "a number from 0 to 2", is_number<0, 2>},
    {"top_p", "a number above 0, up to 1",
     [](const Json& value) { return is_number<0, 1>(value) && value != 0; }},
    {"top_k", "a whole number, or 0 for all", is_integer<-1>},
    {"repetition_penalty", "a number above 0, up to 2",
     [](const Json& value) { return is_number<0, 2>(value) && value != 0; }},
    {"seed", "a whole number from 0 to 2^31 - 1", is_integer<0>},
    {"stop", "a string, or a list of up to 16",
     [](const Json& value) { return is_text(value) || is_text_list<kMaxStops>(value); }},
};

// Validate before copying any value: a copy recurses, so deep nesting could overflow the stack.
http::VoidOutcome check_fields(Json& object, std::string_view what,
                               std::span<const FieldSpec> specs) {
  constexpr std::size_t kShownBytes = 64;
  auto& fields = object.get_ref<Json::object_t&>();
  std::erase_if(fields, [](const auto& field) { return field.second.is_null(); });
  for (const auto& [name, value] : fields) {
    if (std::ranges::find(specs, name, &FieldSpec::name) != specs.end()) continue;
    std::vector<std::string_view> names;
    for (const FieldSpec& field : specs) names.push_back(field.name);
    return problem(http::kBadRequest, "{} has the unknown member '{}'; it takes {}", what,
                   printable(name.substr(0, kShownBytes)), fmt::join(names, ", "));
  }
  for (const FieldSpec& field : specs) {
    const auto found = fields.find(std::string(field.name));
    if (found == fields.end() ? !field.is_required : field.accepts(found->second)) continue;
    return problem(http::kBadRequest, "'{}' is {}; give {}", field.name,
                   found == fields.end() ? "missing" : "not valid", field.expected);
  }
  return {};
}

http::Outcome<Json> read_object(const http::Request& request, std::span<const FieldSpec> specs) {
  TIFFIN_LET(body, decode_text(request.body, "the body"));
  Json object = Json::parse(body, nullptr, false);
  if (!object.is_object()) {
    return problem(
        http::kBadRequest,
        "the body is not a JSON object; send one, or a document as `curl -F file=@PATH`");
  }
  TIFFIN_TRY(check_fields(object, "the body", specs));
  return {std::move(object)};
}

http::VoidOutcome check_text(std::string_view text, std::string_view what) {
  if (without_trailing_space(text).empty()) {
    return problem(http::kBadRequest, "{} is empty; give some text", what);
  }
  if (text.size() <= kMaxTextBytes) return {};
  return problem(http::kContentTooLarge, "{} has {} bytes, and the limit is {}; split it", what,
                 text.size(), format_size(kMaxTextBytes));
}

std::string_view parse_charset(std::string_view content_type) {
  constexpr std::string_view kParameter = "charset=";
  const std::size_t position = content_type.find(kParameter);
  if (position == std::string_view::npos) return {};
  std::string_view charset = content_type.substr(position + kParameter.size());
  if (charset.starts_with('"')) charset.remove_prefix(1);
  return charset.substr(0, charset.find_first_of("\"; /"));
}

http::Outcome<Upload> parse_upload(const std::vector<http::FormPart>& form) {
  std::string_view title;
  std::vector<const http::FormPart*> contents;
  for (const http::FormPart& part : form) {
    if (part.name == "title") {
      title = part.content;
    } else {
      contents.push_back(&part);
    }
  }
  if (contents.size() != 1 || (contents[0]->name != "file" && contents[0]->name != "text")) {
    return problem(http::kBadRequest,
                   "the form must have one 'file' or 'text', and may have a "
                   "'title'; send one document at a time");
  }
  const http::FormPart& content = *contents[0];
  TIFFIN_LET(text, decode_text(content.content, "the file", parse_charset(content.content_type)));
  return Upload{title.empty() ? content.file_name : std::string(title), std::move(text)};
}

http::Outcome<Upload> parse_upload(const http::Request& request) {
  if (request.form) return parse_upload(*request.form);
  TIFFIN_LET(object, read_object(request, kUploadFields));
  TIFFIN_LET(text, decode_text(object["text"].get_ref<const std::string&>(), "the text"));
  return Upload{object.value("title", ""), std::move(text)};
}

}  // namespace

http::Outcome<Upload> read_upload(const http::Request& request) {
  TIFFIN_LET(upload, parse_upload(request));
  TIFFIN_TRY(check_text(upload.text, "the document"));
  TIFFIN_LET(title, decode_text(upload.title, "the title"));
  if (title.size() > kMaxTitleBytes) {
    return problem(http::kBadRequest, "the title has {} bytes, and the limit is {}; shorten it",
                   title.size(), kMaxTitleBytes);
  }
  return Upload{title.empty() ? "Untitled" : title, std::move(upload.text)};
}

http::Outcome<Question> read_question(const http::Request& request) {
  TIFFIN_LET(object, read_object(request, kQuestionFields));
  Json& sampling = object.emplace("gen_params", Json::object()).first.value();
  TIFFIN_TRY(check_fields(sampling, "gen_params", kSamplingFields));
  TIFFIN_LET(task, decode_text(object["task"].get_ref<const std::string&>(), "the task"));
  TIFFIN_TRY(check_text(task, "the task"));
  Question question{.document_ids = object["doc_ids"],
                    .task = std::move(task),
                    .mode = object.value("mode", "exact"),
                    .uses_cache = object.value("use_kv_cache", true),
                    .streams = object.value("stream", false),
                    .sampling = sampling};
  if (object.contains("share")) question.share = object["share"].get<double>();
  if (question.share && question.mode != "repair") {
    return problem(http::kBadRequest, "'share' applies to the mode 'repair' alone; leave it out");
  }
  return question;
}

http::Outcome<ListRange> read_list_range(const http::Request& request) {
  ListRange range{.limit = kMaxListed};
  for (const auto& [name, text] : request.query) {
    const char* const end = text.data() + text.size();
    const auto parsed =
        std::from_chars(text.data(), end, name == "limit" ? range.limit : range.offset);
    if ((name != "limit" && name != "offset") || parsed.ec != std::errc() || parsed.ptr != end ||
        range.limit > kMaxListed) {
      return problem(http::kBadRequest,
                     "'{}={}' is not valid; give a whole offset, and a limit of up to {}",
                     printable(name), printable(text), kMaxListed);
    }
  }
  return range;
}

}  // namespace tiffin::rag
