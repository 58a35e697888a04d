#include "apps/rag/service.h"

#include "apps/rag/admission_limiter.h"
#include "apps/rag/assets.h"
#include "apps/rag/deletion.h"
#include "apps/rag/inference.h"
#include "apps/rag/monitoring.h"
#include "apps/rag/text.h"

namespace tiffin::rag {
namespace {

using http::Json;
using http::Request;
using Reply = http::Outcome<http::Response>;

// Returns the next server-sent event, and whether it is the last.
std::pair<std::string, bool> next_event(Inference& inference) {
  const http::Outcome<std::string> chunk = inference.read();
  if (!chunk.ok()) return {http::format_event("error", json_of(chunk.error())), true};
  if (!chunk->empty()) return {http::format_event("token", {{"text", *chunk}}), false};
  const http::Outcome<Json> answer = inference.finish();
  if (!answer.ok()) return {http::format_event("error", json_of(answer.error())), true};
  return {http::format_event("done", *answer), true};
}

class Service {
 public:
  Service(const Client& records, EngineClient engine, const ServiceOptions& options)
      : context_(records, options.records_namespace, std::move(engine), options.system_prompt),
        timeout_(options.engine.timeout),
        has_disk_(options.has_disk) {}

  Status load() {
    TIFFIN_TRY(context_.catalog.load());
    context_.prefixes.load(context_.catalog.oldest_first());
    return context_.prefills.load();
  }

  Reply add_document(const Request& request) {
    const http::Caller& caller = request.caller;
    TIFFIN_LET(upload, read_upload(request));
    const http::Outcome<AdmissionLimiter::Permit> permit = limiter_.admit();
    TIFFIN_TRY(permit);
    TIFFIN_LET(model, context_.prompt_builder.model(caller));
    TIFFIN_LET(tokens, tokens_that_fit(model, upload.text, caller));
    TIFFIN_LET(document, context_.catalog.add(std::move(upload.title), upload.text, caller));
    // From here on a failure is harmless, because the first question prefills the document again.
    const auto refill =
        context_.prefills.ensure(document, tokens, model, caller.ignoring_disconnect());
    if (refill.ok()) std::ignore = context_.prefills.make_durable(document, caller);
    Json described = describe(document);
    described["tokens"] = tokens.size();
    if (!refill.ok()) described["fallback"] = refill.error().message;
    http::Response response = http::json_response(described, http::kCreated);
    response.headers["Location"] = "/documents/" + document.id;
    return response;
  }

  Reply list_documents(const Request& request) {
    TIFFIN_LET(range, read_list_range(request));
    const std::vector<Document> all = context_.catalog.oldest_first();
    Json listed = Json::array();
    for (std::size_t i = range.offset; i < all.size() && listed.size() < range.limit; ++i) {
      listed.push_back(describe(all[i]));
    }
    return http::json_response({{"documents", std::move(listed)}, {"total", all.size()}});
  }

  Reply get_document(const Request& request) {
    TIFFIN_LET(document, context_.catalog.find(request.id));
    TIFFIN_LET(text, context_.catalog.read_text(document));
    Json described = describe(document);
    described["text"] = std::move(text);
    return http::json_response(described);
  }

  Reply delete_document(const Request& request) {
    TIFFIN_LET(deletion, rag::delete_document(context_, request.id, request.caller));
    return http::json_response({{"id", request.id},
                                {"text_removed", deletion.is_text_removed},
                                {"kv_removed", deletion.is_kv_removed},
                                {"remains", deletion.remains}});
  }

  Reply infer(const Request& request) {
    TIFFIN_LET(question, read_question(request));
    TIFFIN_LET(permit, limiter_.admit());
    const bool streams = question.streams;
    auto inference = std::make_shared<Inference>(context_, std::move(question), request.caller);
    TIFFIN_TRY(inference->start());
    if (streams) {
      auto stream = [inference, permit]() mutable {
        if (!inference) return std::string();
        auto [event, is_last] = next_event(*inference);
        if (is_last) {
          inference.reset();
          permit.reset();
        }
        return event;
      };
      return http::Response{.content_type = "text/event-stream", .stream = std::move(stream)};
    }
    for (bool has_more = true; has_more;) {
      TIFFIN_LET(chunk, inference->read());
      has_more = !chunk.empty();
    }
    TIFFIN_LET(answer, inference->finish());
    return http::json_response(answer);
  }

  Reply drain(const Request& request) {
    TIFFIN_TRY(limiter_.wait_for_running(timeout_, request.caller));
    TIFFIN_TRY(context_.store.flush({.timeout = timeout_, .stop = request.caller.stopping}));
    return http::json_response({{"durable", has_disk_}});
  }

  Reply health(const Request& request) {
    Json state{{"status", "ok"},
               {"model", nullptr},
               {"documents", context_.catalog.size()},
               {"running", limiter_.size()},
               {"durable", has_disk_}};
    if (!context_.engine.is_configured()) return http::json_response(state);
    const auto model = context_.prompt_builder.model(request.caller);
    if (!model.ok()) {
      state.update(http::json_of({http::kServiceUnavailable, model.error().message}));
      state["status"] = "engine_down";
      return http::json_response(state, http::kServiceUnavailable);
    }
    state["model"] = {{"name", model->card.name}, {"max_tokens", model->max_tokens}};
    return http::json_response(state);
  }

 private:
  http::Outcome<Tokens> tokens_that_fit(const ModelInfo& model, std::string_view text,
                                        const http::Caller& caller) const {
    http::Outcome<Tokens> tokens = context_.prompt_builder.tokenize_document(model, text, caller);
    // Engines refuse to tokenize text that far exceeds their model's length.
    if (!tokens.ok() && tokens.error().status == http::kBadRequest) {
      return problem(http::kContentTooLarge, "{}; split the document", tokens.error().message);
    }
    // The task and the answer need at least one token each.
    const std::size_t others = model.preamble.size() + model.tail.size() + 2;
    if (!tokens.ok() || tokens->size() + others <= model.max_tokens) return tokens;
    return problem(http::kContentTooLarge,
                   "the document has {} tokens and a prompt {} more, but the model's length is {}; "
                   "split the document",
                   tokens->size(), others, model.max_tokens);
  }

  Json describe(const Document& document) const {
    const Prefill prefill = context_.prefills.find(document);
    return {{"id", document.id},
            {"title", document.title},
            {"bytes", document.bytes},
            {"created", document.created_us / 1'000'000},
            {"tokens", prefill.tokens == 0 ? Json() : Json(prefill.tokens)},
            {"cached", context_.prefills.is_stored(prefill)},
            {"fallback", prefill.fallback.empty() ? Json() : Json(prefill.fallback)},
            {"durable", has_disk_}};
  }

  ServiceContext context_;
  AdmissionLimiter limiter_;
  std::chrono::seconds timeout_;
  bool has_disk_;
};

}  // namespace

Result<std::vector<http::Route>> open_service(const Client& store, const ServiceOptions& options) {
  TIFFIN_LET(engine, EngineClient::create(options.engine));
  TIFFIN_LET(records, store.in_namespace(options.records_namespace));
  const auto service = std::make_shared<Service>(records, std::move(engine), options);
  TIFFIN_TRY(service->load());
  std::vector<http::Route> routes = {
      {"POST", "/documents", std::bind_front(&Service::add_document, service)},
      {"GET", "/documents", std::bind_front(&Service::list_documents, service)},
      {"GET", "/documents/{id}", std::bind_front(&Service::get_document, service)},
      {"DELETE", "/documents/{id}", std::bind_front(&Service::delete_document, service)},
      {"POST", "/infer", std::bind_front(&Service::infer, service)},
      {"POST", "/drain", std::bind_front(&Service::drain, service)},
      {"GET", "/health", std::bind_front(&Service::health, service)},
  };
  for (http::Route& route : monitoring_routes(store)) routes.push_back(std::move(route));
  for (const Asset& asset : assets()) {
    const auto serve = [&asset](const Request& /*request*/) -> Reply {
      return http::Response{http::kOk, std::string(asset.content_type), std::string(asset.content)};
    };
    routes.push_back({"GET", std::string(asset.path), serve, /*needs_token=*/false});
  }
  return routes;
}

}  // namespace tiffin::rag
