#include "cpu/packed_linear.h"

#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

// A slab of the weight is used by a whole block of rows while the next slab arrives from memory.
constexpr Index kSlabDepth = 192, kRowBlock = 128;

static float* panel_of(In panels, Index layer, Index panel) {
  const Index word = panels.dtype == DType::kBFloat16 ? 2 : 1;
  return panels.floats() + (layer * panels.stride[0] + panel * panels.stride[1]) / word;
}

void pack_weight(int threads, In words, Out panels) {
  const Index outputs = words.size[0], depth = words.size[1];
  for_each_row(threads, ceil_div(outputs, kPanelWidth), depth * kPanelWidth, [&](Index panel) {
    const Index first = panel * kPanelWidth;
    transpose({words.floats() + first * words.stride[0], words.stride[0]},
              min<Index>(kPanelWidth, outputs - first), depth, kPanelWidth,
              {panels.floats() + first * depth, kPanelWidth});
  });
}

void project(const PackedLinear& linear, Index layer, Rows x, Index rows, Rows y, Index outputs, bool add) {
  const Index panels = linear.panels.size[1], depth = linear.panels.size[2];
  const bool halves = linear.panels.dtype == DType::kBFloat16;
  const Index blocks = ceil_div(rows, kRowBlock);
  share(blocks * panels, [&](Index task) {
    const Index first = rows * (task / panels) / blocks, count = rows * (task / panels + 1) / blocks - first;
    const Index column = task % panels * kPanelWidth, width = min<Index>(kPanelWidth, outputs - column);
    const Index strips = ceil_div(count, kTileRows);
    float* panel = panel_of(linear.panels, layer, task % panels);
    for (Index k = 0; k < depth; k += kSlabDepth) {
      const Index slab = min(kSlabDepth, depth - k), step = ceil_div(kPanelWidth * 4, strips);
      const char* next = reinterpret_cast<const char*>(panel + (k + slab) * kPanelWidth);
      for (Index strip = 0; strip < strips; ++strip) {
        const Index row = first + count * strip / strips, height = first + count * (strip + 1) / strips - row;
        const Rows c = y.from(row, column);
        const Product product{slab,
                              {x[row] + (halves ? 2 * k : k), x.stride, 1},
                              {panel + k * kPanelWidth, kPanelWidth},
                              k || add ? c : Rows{},
                              c,
                              {next + strip * step * slab, step}};
        (halves ? multiply_bfloat16_panel : multiply_panel)(height, width, product);
      }
    }
    if (!linear.bias) return;
    const float* bias = linear.bias.floats() + layer * outputs + column;
    for (Index row = first; row < first + count; ++row)
      for (Index i = 0; i < width; ++i) y[row][column + i] += bias[i];
  });
}

void unpack_row(const PackedLinear& linear, Index index, Index size, float* row) {
  const float* words = panel_of(linear.panels, 0, index / kPanelWidth) + index % kPanelWidth;
  if (linear.panels.dtype == DType::kFloat32) {
    for (Index i = 0; i < size; ++i) row[i] = words[i * kPanelWidth];
    return;
  }
  for (Index i = 0; i < size; ++i) {
    const std::uint32_t word = load_bytes<std::uint32_t>(words + i / 2 * kPanelWidth);
    const std::uint32_t bits = i % 2 ? word & 0xffff0000 : word << 16;
    row[i] = load_bytes<float>(&bits);
  }
}

}  // namespace fastrl::FASTRL_ISA
