// The fields of a Hugging Face config, with errors that name them.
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

// A field's names in different families. The first that is set counts; null counts as not set. A
// field of a nested object is named as "attn_config.kv_n_heads".
using Names = std::initializer_list<std::string_view>;

// A read that fails gives an empty value. Copies share the first failure, and the record of which
// fields were asked for.
class Config {
 public:
  // The language model's part, with the defaults that its family leaves out of the file. A family
  // that is not known is an error.
  static Result<Config> create(nlohmann::json fields);

  // With that layer's own settings, where the config has some.
  Config for_layer(std::uint64_t layer) const;

  // Whether its family is among these, which spaces separate.
  bool is(std::string_view families) const;
  // It names no family, so it means what its fields say and no more.
  bool is_generic() const;

  bool has(Names names) const { return find(names).second != nullptr; }
  // The file or its family's defaults have one of these, if only as null.
  bool mentions(Names names) const;
  // The name under which the config has the field, or under which its family would.
  std::string_view name(Names names) const { return find(names).first; }
  std::optional<bool> flag(std::string_view name) const;
  std::string text(Names names) const;
  // At most 2^20, so a product of three cannot overflow. A required one must be above 0.
  std::uint64_t number(Names names) const;
  std::uint64_t number(Names names, std::uint64_t otherwise) const;
  // The same for a count of tokens, which is at most 2^32.
  std::uint64_t length(Names names) const;
  std::uint64_t length(Names names, std::uint64_t otherwise) const;
  // Any number, or a list's first: for estimates.
  double rough(Names names, double otherwise = 0) const;
  std::vector<std::uint64_t> numbers(Names names) const;
  std::vector<std::string> texts(Names names) const;
  // Null if it is not set.
  const nlohmann::json* value(Names names) const { return find(names).second; }

  // Declares that these do not change the cache of this model.
  void ignore(Names names) const;
  void fail(Error error) const;
  void fail_value(Names names, std::string_view wanted) const;
  bool ok() const;
  // The first failure. Else an error if a field that nobody asked for may shape the cache.
  Status finish(std::uint64_t layers) const;

 private:
  struct Shared;

  explicit Config(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  const nlohmann::json* lookup(std::string_view name) const;
  std::pair<std::string_view, const nlohmann::json*> find(Names names) const;
  std::uint64_t whole(Names names, std::optional<std::uint64_t> otherwise,
                      std::uint64_t most) const;

  std::shared_ptr<Shared> shared_;
  const nlohmann::json* layer_fields_ = nullptr;  // Owned by `shared_`.
};

}  // namespace tiffin::model
