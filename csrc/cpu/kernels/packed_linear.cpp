#include "cpu/packed_linear.h"

#include "cpu/narrow.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {
namespace {

// A slab of the weight is used by a whole block of rows while the next slab arrives from memory.
constexpr Index kSlabDepth = 12 * kScaledWords, kRowBlock = 128;

float* panel_of(In panels, Index layer, Index panel) {
  return panels.floats() + (layer * panels.size[1] + panel) * panels.size[2] * kPanelWidth;
}

NarrowFormat format_of(In panels) {
  if (panels.dtype == DType::kBFloat16) return bfloat16_format();
  if (panels.dtype == DType::kInt8) return int8_format();
  const auto multiply = [](Index rows, Index columns, const Product& p, const float*) {
    multiply_panel(rows, columns, p);
  };
  return {nullptr, multiply, kScaledWords};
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

void project(const PackedLinear& linear, Index layer, Rows x, Rows words, Index rows, Rows y, Index outputs,
             bool add) {
  const Index panels = linear.panels.size[1], depth = linear.panels.size[2];
  const NarrowFormat format = format_of(linear.panels);
  if (format.narrow) {
    share(rows, [&](Index row) { format.narrow(x[row], depth, words[row]); });
    x = words;
  }
  const Index blocks = ceil_div(rows, kRowBlock);
  share(blocks * panels, [&](Index task) {
    const Index first = rows * (task / panels) / blocks, count = rows * (task / panels + 1) / blocks - first;
    const Index column = task % panels * kPanelWidth, width = min<Index>(kPanelWidth, outputs - column);
    const Index strips = ceil_div(count, kTileRows), step = ceil_div(kPanelWidth * 4, strips);
    float* panel = panel_of(linear.panels, layer, task % panels);
    const float* scales =
        linear.scales ? linear.scales.floats() + layer * linear.scales.size[1] + column : nullptr;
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
    const float* bias = linear.bias.floats() + layer * outputs + column;
    for (Index row = first; row < first + count; ++row)
      for (Index i = 0; i < width; ++i) y[row][column + i] += bias[i];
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
