// GAE. A step is the affine map A -> decay * A + delta, so a vector of steps composes in log2(lanes) rounds.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fastrl::FASTRL_ISA {

// Gives each lane the value of the first lane at or after it that is `known`; `beyond` if there is none.
template <int N = 1>
static FASTRL_INLINE Vec next_known(Vec value, Ints known, Vec beyond) {
  if constexpr (N == kLanes)
    return known ? value : beyond;
  else
    return next_known<2 * N>(known ? value : later<N>(value, Vec{}), known | later<N>(known, Ints{}), beyond);
}

// Runs the maps from the last lane to the first, starting from `beyond`. A decay of 0 also stops a NaN.
template <int N = 1>
static FASTRL_INLINE Vec scan(Vec decay, Vec delta, Vec beyond) {
  if constexpr (N == kLanes)
    return decay != 0.0f ? delta + decay * beyond : delta;
  else
    return scan<2 * N>(decay * later<N>(decay, splat(1.0f)),
                       decay != 0.0f ? delta + decay * later<N>(delta, Vec{}) : delta, beyond);
}

void gae(int threads, In rewards, In values, In mask, In dones, In bootstrap, Out advantages, Out returns,
         double gamma, double lam) {
  const Index steps = rewards.size[1];
  for_each_row(threads, rewards.size[0], steps, [=](Index row) {
    const Vec discount = splat(gamma), trace = splat(gamma * lam);
    Vec next_value = splat(bootstrap ? bootstrap.floats()[row] : 0.0f), next_advantage = {};
    for (Index t = round_up(steps, kLanes) - kLanes; t >= 0; t -= kLanes) {
      const Index at = row * steps + t, count = steps - t;
      const Ints acts = load_flags(mask, at, count, true), ends = load_flags(dones, at, count, false);
      const Vec value = values ? load(values.floats() + at, count) : Vec{};
      const Vec carried = next_known(value, acts, next_value);
      const Vec future = ends ? Vec{} : discount * later<1>(carried, next_value);
      const Vec delta = load(rewards.floats() + at, count) + future - value;
      const Vec advantage =
          scan(acts ? (ends ? Vec{} : trace) : splat(1.0f), acts ? delta : Vec{}, next_advantage);
      store(advantages.floats() + at, acts ? advantage : Vec{}, count);
      store(returns.floats() + at, acts ? advantage + value : Vec{}, count);
      next_value = splat_first(carried);
      next_advantage = splat_first(advantage);
    }
  });
}

}  // namespace fastrl::FASTRL_ISA
