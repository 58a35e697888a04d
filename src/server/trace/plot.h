// Draws the hit ratio against the capacity as an SVG image.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tiffin::trace {

struct Plot {
  struct Capacity {
    double value;  // Positive, and in ascending order.
    std::string label;
  };
  struct Curve {
    std::string_view name;
    std::vector<double> ratios;  // One for each capacity.
  };

  // No text here comes from a user, so none is escaped.
  std::string_view unit;
  std::vector<Capacity> capacities;
  std::vector<Curve> curves;
};

std::string to_svg(const Plot& plot);

}  // namespace tiffin::trace
