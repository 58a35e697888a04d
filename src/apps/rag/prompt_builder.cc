#include "apps/rag/prompt_builder.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "apps/rag/text.h"

namespace tiffin::rag {
namespace {

constexpr std::size_t kMaxControlTokens = 256;

// Some templates refuse a system turn, and base models have no template.
enum class Framing : std::uint8_t { kSystemTurn, kUserTurnOnly, kPlainText };

http::Json make_tokenize_request(Framing framing, const std::string& system_prompt,
                                 const std::string& content) {
  const auto turn = [](const char* role, const std::string& text) {
    return http::Json{{"role", role}, {"content", text}};
  };
  const std::string joined = system_prompt.empty() ? content : system_prompt + "\n\n" + content;
  if (framing == Framing::kPlainText) return {{"prompt", joined + "\n\nAnswer:"}};
  if (framing == Framing::kUserTurnOnly || system_prompt.empty()) {
    return {{"messages", http::Json::array({turn("user", joined)})}};
  }
  return {{"messages", http::Json::array({turn("system", system_prompt), turn("user", content)})}};
}

// The engine's API does not list the special tokens, but all are in brackets, like <|im_end|>, </s>
// and [INST]. A false positive is harmless: the token is only split in two.
bool looks_like_control(std::string_view token_string) {
  const bool is_bracketed = (token_string.starts_with('<') && token_string.ends_with('>')) ||
                            (token_string.starts_with('[') && token_string.ends_with(']'));
  const bool stands_for_byte = token_string.starts_with("<0x");
  return is_bracketed && !stands_for_byte &&
         std::ranges::any_of(token_string,
                             [](unsigned char character) { return std::isalnum(character) != 0; });
}

}  // namespace

http::Outcome<ModelInfo> PromptBuilder::model(const http::Caller& caller) {
  TIFFIN_LET(card, engine_.model_card(caller));
  may_engine_keep_kv_ = card.owner != "tiffin";
  return infer_template(card, caller);
}

http::Outcome<Tokens> PromptBuilder::tokenize(const ModelInfo& model, std::string_view text,
                                              const http::Caller& caller) const {
  const auto tokenize_as_is = [&](std::string_view chunk) {
    return engine_.tokenize({{"model", model.card.name},
                             {"prompt", chunk},
                             {"add_special_tokens", false},
                             {"return_token_strs", true}},
                            caller);
  };
  TIFFIN_LET(whole, tokenize_as_is(text));
  if (whole.token_strings.empty()) return whole.tokens;
  Tokens tokens;
  std::map<std::string_view, Tokens> escaped_tokens;
  for (std::size_t i = 0; i < whole.tokens.size(); ++i) {
    const std::string_view token_string = whole.token_strings[i];
    if (!looks_like_control(token_string)) {
      tokens.push_back(whole.tokens[i]);
      continue;
    }
    if (!escaped_tokens.contains(token_string)) {
      if (escaped_tokens.size() == kMaxControlTokens) {
        return problem(http::kBadRequest,
                       "the text has over {} different control tokens; remove them",
                       kMaxControlTokens);
      }
      for (const std::string_view half : {token_string.substr(0, 1), token_string.substr(1)}) {
        TIFFIN_LET(plain, tokenize_as_is(half));
        append(escaped_tokens[token_string], plain.tokens);
      }
    }
    append(tokens, escaped_tokens[token_string]);
  }
  return tokens;
}

http::Outcome<Tokens> PromptBuilder::tokenize_document(const ModelInfo& model,
                                                       std::string_view text,
                                                       const http::Caller& caller) const {
  return tokenize(model, fmt::format("{}\n\n", without_trailing_space(text)), caller);
}

// Renders two prompts with different contents. Their common prefix and suffix are the template.
http::Outcome<ModelInfo> PromptBuilder::infer_template(const ModelCard& card,
                                                       const http::Caller& caller) const {
  for (const auto framing : {Framing::kSystemTurn, Framing::kUserTurnOnly, Framing::kPlainText}) {
    const auto render = [&](const std::string& content) {
      http::Json request = make_tokenize_request(framing, system_prompt_, content);
      request["model"] = card.name;
      return engine_.tokenize(request, caller);
    };
    const http::Outcome<Tokenized> first = render("apple");
    if (!first.ok() && first.error().status == http::kBadRequest) continue;
    TIFFIN_TRY(first);
    TIFFIN_LET(second, render("Zoom"));
    const Tokens& one = first->tokens;
    const Tokens& other = second.tokens;
    const auto start = std::ranges::mismatch(one, other).in1;
    const auto stop = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first;
    if (start >= stop.base()) continue;
    ModelInfo model{card, first->max_tokens, {one.begin(), start}, {stop.base(), one.end()}};
    model.digest = digest_of(http::dump_json({card.name, card.root, model.preamble}));
    return model;
  }
  return problem(http::kBadGateway,
                 "the engine's /tokenize rejects every prompt format; see its log");
}

}  // namespace tiffin::rag
