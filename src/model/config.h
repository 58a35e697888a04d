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

// A field's names in different families. The first that is set counts; null counts as not set.
using Names = std::initializer_list<std::string_view>;

// A read that fails gives an empty value. Copies share the first failure, in status().
class Config {
 public:
  // The language model's part, with the defaults that its family leaves out of the file.
  static Result<Config> parse(std::string_view text);

  // With that layer's own settings, where the config has some.
  Config for_layer(std::uint64_t layer) const;
  // With the fields of a nested object, each under `prefix` and its name.
  Config with_nested(std::string_view name, std::string_view prefix) const;

  bool has(Names names) const { return find(names).second != nullptr; }
  std::optional<bool> flag(std::string_view name) const;
  std::string text(Names names) const;
  // At most 2^32. A required one must be above 0.
  std::uint64_t number(Names names) const;
  std::uint64_t number(Names names, std::uint64_t otherwise) const;
  // Any number, or a list's first: for estimates.
  double rough(Names names, double otherwise = 0) const;
  std::vector<std::uint64_t> numbers(Names names) const;
  std::vector<std::string> texts(Names names) const;

  void fail(Error error) const;
  Status status() const { return *status_; }

 private:
  Config(nlohmann::json fields, std::shared_ptr<Status> status);
  std::pair<std::string_view, const nlohmann::json*> find(Names names) const;
  void fail_type(std::string_view name, const nlohmann::json& value, const char* wanted) const;

  std::shared_ptr<const nlohmann::json> fields_;
  std::shared_ptr<Status> status_;
};

}  // namespace tiffin::model
