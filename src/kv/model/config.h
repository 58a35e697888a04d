// Typed access to the fields of a Hugging Face config, with error messages that name the field.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tiffin/result.h"

namespace tiffin::model {

// The alternative names of one field in different model families. The first name with a non-null
// value is used. A field of a nested object is written as "attn_config.kv_n_heads".
using Names = std::initializer_list<std::string_view>;

// A failed read returns an empty value and records the error, which finish() returns. Copies share
// the first error and the set of fields that have been read.
class Config {
 public:
  // Extracts the language model's fields and adds its family's defaults. An unknown family fails.
  static Result<Config> create(nlohmann::json fields);

  // Returns a view in which the settings of `layer`, if any, override the global ones.
  Config for_layer(std::uint64_t layer) const;

  // Returns whether the model's family is in this space-separated list.
  bool is_family(std::string_view families) const;
  // Returns whether the config names no family, so that no family's defaults or rules apply.
  bool is_generic() const;

  bool has(Names names) const { return find(names).second != nullptr; }
  // Returns whether the file or the family's defaults have one of these names, even as null.
  bool mentions(Names names) const;
  // Returns the name that the config uses for the field, or that its family would use.
  std::string_view name(Names names) const { return find(names).first; }
  std::optional<bool> flag(std::string_view name) const;
  std::string text(Names names) const;
  // Reads an integer up to 2^20, so that a product of three cannot overflow. Without a `fallback`,
  // the field is required and must be positive.
  std::uint64_t number(Names names) const;
  std::uint64_t number(Names names, std::uint64_t fallback) const;
  // Like number(), for a token count up to 2^32.
  std::uint64_t length(Names names) const;
  std::uint64_t length(Names names, std::uint64_t fallback) const;
  // Reads a non-negative number, or the first element of a list, for use in estimates.
  double approximate_number(Names names, double fallback = 0) const;
  std::vector<std::uint64_t> numbers(Names names) const;
  std::vector<std::string> texts(Names names) const;
  // Returns null if the field is not set.
  const nlohmann::json* value(Names names) const { return find(names).second; }

  // Marks fields that do not affect this model's cache, so that finish() accepts them.
  void ignore(Names names) const;
  void fail(const Error& error) const;
  void fail_value(Names names, std::string_view wanted) const;
  bool ok() const;
  // Returns the first recorded error. Otherwise fails if an unread field might affect the cache.
  Status finish(std::uint64_t layers) const;

 private:
  struct Shared;

  explicit Config(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  const nlohmann::json* lookup(std::string_view name) const;
  std::pair<std::string_view, const nlohmann::json*> find(Names names) const;
  std::uint64_t integer(Names names, std::optional<std::uint64_t> fallback,
                        std::uint64_t limit) const;

  std::shared_ptr<Shared> shared_;
  const nlohmann::json* layer_fields_ = nullptr;  // Owned by `shared_`.
};

}  // namespace tiffin::model
