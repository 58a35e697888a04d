// Writes metrics in the Prometheus text exposition format.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

namespace tiffin::metrics {

class Exposition {
 public:
  // Pairs of a name and a value. A value may be any bytes.
  using Labels = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  // Each starts a metric, whose samples follow. The name gets the prefix "tiffin_", and a counter's
  // also gets the suffix "_total".
  void counter(std::string_view name, std::string_view help);
  void gauge(std::string_view name, std::string_view help) { begin(name, "gauge", help); }
  void histogram(std::string_view name, std::string_view help) { begin(name, "histogram", help); }

  void sample(Labels labels, std::uint64_t value) {
    write_sample("", labels, std::to_string(value));
  }
  // Writes a sample under the metric's name plus `suffix`, as a histogram needs.
  void write_sample(std::string_view suffix, Labels labels, std::string_view value);

  std::string finish() { return std::move(text_); }

 private:
  void begin(std::string_view name, std::string_view type, std::string_view help);

  std::string name_;
  std::string text_;
};

}  // namespace tiffin::metrics
