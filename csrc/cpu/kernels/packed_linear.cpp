#include "cpu/packed_linear.h"

#include "cpu/narrow.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

float* panel_of(In panels, Index matrix, Index panel) {
  return panels.floats() + (matrix * panels.size[1] + panel) * panels.size[2] * kPanelWidth;
}

NarrowFormat format_of(In panels) {
  if (panels.dtype == DType::kBFloat16) return bfloat16_format();
  if (panels.dtype == DType::kInt8) return int8_format();
  const auto multiply = [](Index rows, Index columns, const Product& p, const float*) {
    multiply_panel(rows, columns, p);
  };
  return {nullptr, multiply, kScaledWords};
}

// Inside with_team: x as the format's tiles read it.
Rows prepare(const PackedLinear& linear, const NarrowFormat& format, Rows x, Rows words, Index rows) {
  if (!format.narrow) return x;
  share(rows, [&](Index row) { format.narrow(x[row], linear.panels.size[2], words[row]); });
  return words;
}

void project_panel(const PackedLinear& linear, const NarrowFormat& format, Group group, Index index, Rows x,
                   Rows y, Index outputs, bool add) {
  const Index depth = linear.panels.size[2], first = group.first, count = group.rows;
  const Index column = index * kPanelWidth, width = min<Index>(kPanelWidth, outputs - column);
  const Index strips = ceil_div(count, format.rows), step = ceil_div(kPanelWidth * 4, strips);
  float* panel = panel_of(linear.panels, group.matrix, index);
  const float* scales =
      linear.scales ? linear.scales.floats() + group.matrix * linear.scales.size[1] + column : nullptr;
  for (Index k = 0; k < depth; k += kSlabDepth) {
    const Index slab = min(kSlabDepth, depth - k);
    const char* next = reinterpret_cast<const char*>(panel + (k + slab) * kPanelWidth);
    for (Index strip = 0; strip < strips; ++strip) {
      const Index row = first + count * strip / strips, height = first + count * (strip + 1) / strips - row;
      const Strided a{x[row] + k / kScaledWords * format.words_per_run, x.stride, 1};
      const Rows b{panel + k * kPanelWidth, kPanelWidth}, c = y.from(row, column);
      format.multiply(height, width,
                      {slab, a, b, k || add ? c : Rows{}, c, {next + strip * step * slab, step}}, scales);
    }
  }
  if (!linear.bias) return;
  const float* bias = linear.bias.floats() + group.matrix * outputs + column;
  for (Index row = first; row < first + count; ++row)
    for (Index i = 0; i < width; ++i) y[row][column + i] += bias[i];
}

}  // namespace

void pack_weight(int threads, In words, Out panels) {
  const Index outputs = words.size[0], depth = words.size[1];
  for_each_row(threads, ceil_div(outputs, kPanelWidth), depth * kPanelWidth, [&](Index panel) {
    const Index first = panel * kPanelWidth;
    transpose({words.floats() + first * words.stride[0], words.stride[0]},
              min<Index>(kPanelWidth, outputs - first), depth, kPanelWidth,
              {panels.floats() + first * depth, kPanelWidth});
  });
}

void project(const PackedLinear& linear, Rows x, Rows words, Index rows, Rows y, Index outputs, bool add) {
  const Index panels = linear.panels.size[1];
  const NarrowFormat format = format_of(linear.panels);
  x = prepare(linear, format, x, words, rows);
  share(ceil_div(rows, kGroupRows) * panels, [&](Index task) {
    project_panel(linear, format, block_of(0, 0, rows, task / panels), task % panels, x, y, outputs, add);
  });
}

void project_groups(const PackedLinear& linear, Groups groups, Rows x, Rows words, Index rows, Rows y,
                    Index outputs) {
  // A task is a run of panels, each of which fetches the next: as long as leaves every thread several.
  const Index panels = linear.panels.size[1], runs = min(panels, ceil_div(16 * team_size(), groups.count));
  const NarrowFormat format = format_of(linear.panels);
  x = prepare(linear, format, x, words, rows);
  share_uneven(groups.count * runs, [&](Index task) {
    for (Index panel = panels * (task % runs) / runs; panel < panels * (task % runs + 1) / runs; ++panel)
      project_panel(linear, format, groups.data[task / runs], panel, x, y, outputs, false);
  });
}

void unpack_row(const PackedLinear& linear, Index index, Index size, float* row) {
  const float* words = panel_of(linear.panels, 0, index / kPanelWidth) + index % kPanelWidth;
  const Index per_word = linear.panels.size[4];
  for (Index i = 0; i < size; ++i) {
    const std::uint32_t word = load_bytes<std::uint32_t>(words + i / per_word * kPanelWidth);
    const std::uint32_t bits = per_word == 1 ? word : i % 2 ? word & 0xffff0000 : word << 16;
    row[i] = linear.scales ? std::int8_t(word >> i % 4 * 8) * linear.scales.floats()[index]
                           : load_bytes<float>(&bits);
  }
}

}  // namespace fastrl::FASTRL_ISA
