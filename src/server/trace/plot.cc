#include "server/trace/plot.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace tiffin::trace {
namespace {

constexpr double kLeft = 64;
constexpr double kRight = 608;
constexpr double kTop = 48;
constexpr double kBottom = 328;

std::string label_at(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}'>{}</text>\n", x, y, anchor,
                     text);
}

std::string line_at(double x1, double y1, double x2, double y2, std::string_view style) {
  return fmt::format("<path d='M{:.1f} {:.1f}L{:.1f} {:.1f}' {}/>\n", x1, y1, x2, y2, style);
}

// The x axis is logarithmic.
double x_of(const Plot& plot, std::size_t point) {
  const double least = plot.capacities.front().value;
  const double span = std::log(plot.capacities.back().value / least);
  const double share = span > 0 ? std::log(plot.capacities[point].value / least) / span : 0.5;
  return kLeft + (share * (kRight - kLeft));
}

double y_of(double ratio, int tenths) { return kBottom - (ratio * 10 / tenths * (kBottom - kTop)); }

std::string draw_axes(const Plot& plot, int tenths) {
  constexpr double kLabelWidth = 56;
  std::string svg;
  for (int tenth = 0; tenth <= tenths; ++tenth) {
    const double y = y_of(tenth / 10.0, tenths);
    svg += line_at(kLeft, y, kRight, y, "stroke='#ddd'");
    svg += label_at(kLeft - 8, y + 4, "end", fmt::format("{:.1f}", tenth / 10.0));
  }
  double last_x = -kLabelWidth;
  for (std::size_t point = 0; point < plot.capacities.size(); ++point) {
    const double x = x_of(plot, point);
    if (x - last_x < kLabelWidth) continue;
    svg += line_at(x, kBottom, x, kBottom + 4, "stroke='#888'");
    svg += label_at(x, kBottom + 20, "middle", plot.capacities[point].label);
    last_x = x;
  }
  return svg + label_at(16, 24, "start", "hit ratio") +
         label_at((kLeft + kRight) / 2, kBottom + 42, "middle",
                  fmt::format("capacity in {}", plot.unit));
}

std::string draw_curve(const Plot& plot, std::size_t number, int tenths) {
  constexpr std::array kColours{"#0072b2", "#d55e00", "#666"};
  constexpr std::array kDashes{"none", "6 3", "2 3"};
  const Plot::Curve& curve = plot.curves[number];
  const char* const colour = kColours[number % kColours.size()];
  const std::string style =
      fmt::format("fill='none' stroke='{}' stroke-width='2' stroke-dasharray='{}'", colour,
                  kDashes[number % kDashes.size()]);
  std::string points;
  std::string svg;
  for (std::size_t point = 0; point < curve.ratios.size(); ++point) {
    const double x = x_of(plot, point);
    const double y = y_of(curve.ratios[point], tenths);
    points += fmt::format("{:.1f},{:.1f} ", x, y);
    svg += fmt::format(
        "<circle cx='{:.1f}' cy='{:.1f}' r='3' fill='{}'><title>{} at {}: "
        "{:.3f}</title></circle>\n",
        x, y, colour, curve.name, plot.capacities[point].label, curve.ratios[point]);
  }
  const double legend = 260 + (120 * static_cast<double>(number));
  return svg + fmt::format("<polyline points='{}' {}/>\n", points, style) +
         line_at(legend, 20, legend + 28, 20, style) +
         label_at(legend + 34, 24, "start", curve.name);
}

}  // namespace

std::string to_svg(const Plot& plot) {
  int tenths = 1;
  for (const Plot::Curve& curve : plot.curves)
    tenths = std::max(tenths, static_cast<int>(std::ceil(10 * std::ranges::max(curve.ratios))));
  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 384' font-family='sans-serif' "
      "font-size='13' role='img'>\n<title>Hit ratio by capacity</title>\n"
      "<rect width='640' height='384' fill='white'/>\n" +
      draw_axes(plot, tenths);
  for (std::size_t number = 0; number < plot.curves.size(); ++number)
    svg += draw_curve(plot, number, tenths);
  return svg + "</svg>\n";
}

}  // namespace tiffin::trace
