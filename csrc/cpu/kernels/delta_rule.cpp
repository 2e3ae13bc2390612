// The gated delta rule over a packed tree, a chunk of rows at a time. reference/delta_net.py defines it.
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"
#include "cpu/tile.h"

namespace fastrl::FASTRL_ISA {
namespace {

constexpr Index kChunk = 32;

// Chunks in a row along one path share a slot, in which the state changes in place.
struct Chunk {
  std::int32_t first, length, parent, slot;
};

// What has faded below float32's precision is 0, which keeps slow denormals out of the products.
FASTRL_INLINE Vec fade(Vec x) { return x < -30.0f ? Vec{} : exp(x); }

Strided by_rows(Rows m) { return {m.data, m.stride, 1}; }
Strided by_columns(Rows m) { return {m.data, 1, m.stride}; }

struct Problem {
  In mixed, beta, decay;
  const Chunk* chunks;
  const std::int32_t* roots;
  Index chunk_count, trees, key_heads, heads, value_size, key_size, keys, values, state_size;
  Index slots = 1, largest = 0;

  Problem(In mixed, In beta, In decay, In chunks, In roots, Index key_heads, Index value_size)
      : mixed(mixed),
        beta(beta),
        decay(decay),
        chunks(chunks.as<Chunk>()),
        roots(roots.as<std::int32_t>()),
        chunk_count(chunks.size[0]),
        trees(roots.size[0] - 1),
        key_heads(key_heads),
        heads(beta.size[1]),
        value_size(value_size),
        key_size((mixed.size[1] - heads * value_size) / (2 * key_heads)),
        keys(round_up(key_size, kLanes)),
        values(round_up(value_size, kLanes)),
        state_size(key_size * values) {
    for (Index i = 0; i < chunk_count; ++i) slots = max<Index>(slots, this->chunks[i].slot + 1);
    for (Index i = 0; i < trees; ++i) largest = max<Index>(largest, this->roots[i + 1] - this->roots[i]);
  }

  bool continued(Index i) const { return i + 1 < chunk_count && chunks[i + 1].parent == i; }
  Index query_at(Index head) const { return head / (heads / key_heads) * key_size; }
  Index key_at(Index head) const { return key_heads * key_size + query_at(head); }
  Index value_at(Index head) const { return 2 * key_heads * key_size + head * value_size; }
  Index workspace_size() const { return 16 * kChunk * (keys + values + kChunk) + 2 * keys * values; }
};

// One thread's work on one head of one chunk. Matrices of 2 n rows hold the keys' part, then the queries'.
struct Worker {
  const Problem& p;
  float* free;
  Index n = 0, first = 0, head = 0;
  alignas(kCacheLine) float beta[kChunk], total[kChunk], since_start[kChunk], until_end[kChunk];
  float inverse_norm[2 * kChunk];
  const Rows unit = take(2 * kChunk, p.keys), turned = take(p.keys, kChunk), dots = take(2 * kChunk, kChunk),
             faded = take(kChunk, kChunk), weights = take(2 * kChunk, kChunk),
             recalled = take(2 * kChunk, p.values), spare = take(kChunk, p.values);

  Worker(const Problem& problem, float* workspace) : p(problem), free(workspace) {}

  Rows take(Index rows, Index stride) { return {(free += rows * stride) - rows * stride, stride}; }
  float query_scale() const { return 1 / __builtin_sqrtf(p.key_size); }

  // Normalises keys and queries. `weights` then holds minus the solve's triangle, and the outputs' weights.
  void prepare(const Chunk& chunk, Index of_head) {
    n = chunk.length, first = chunk.first, head = of_head;
    float sum = 0;
    for (Index i = 0; i < kChunk; ++i) {
      if (i < n) sum += p.decay.floats()[(first + i) * p.heads + head];
      total[i] = sum, beta[i] = i < n ? p.beta.floats()[(first + i) * p.heads + head] : 0;
    }
    for (Index i = 0; i < kChunk; i += kLanes) {
      store(since_start + i, fade(load(total + i)));
      store(until_end + i, fade(sum - load(total + i)));
    }
    for (Index i = 0; i < 2 * n; ++i) {
      const Index at = (first + i % n) * p.mixed.stride[0] + (i < n ? p.key_at(head) : p.query_at(head));
      read_row(p.mixed, at, p.key_size, unit[i]);
      inverse_norm[i] = 1 / __builtin_sqrtf(dot_rows(unit[i], unit[i], p.keys) + 1e-6f);
      scale_row(unit[i], inverse_norm[i] * (i < n ? 1 : query_scale()), p.keys, unit[i]);
    }
    transpose(unit, n, p.key_size, kChunk, turned);
    multiply(2 * n, kChunk, {p.key_size, by_rows(unit), turned, {}, dots});
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j < kChunk; j += kLanes) {
        const Ints column = lane_index() + int(j);
        const Vec left = fade(column <= int(i) ? total[i] - load(total + j) : splat(-100.0f));
        store(faded[i] + j, left);
        store(weights[i] + j, column < int(i) ? -beta[i] * left * load(dots[i] + j) : Vec{});
        store(weights[n + i] + j, left * load(dots[n + i] + j));
      }
    }
  }

  // What each row writes to the state. `errors` may be `updates`; `recalled` gets unit * state for `rows`.
  void solve(Rows state, Index rows, Rows errors, Rows updates) {
    if (state.data) multiply(rows, p.values, {p.key_size, by_rows(unit), state, {}, recalled});
    for (Index i = 0; i < n; ++i) {
      read_row(p.mixed, (first + i) * p.mixed.stride[0] + p.value_at(head), p.value_size, errors[i]);
      if (state.data) add_scaled_row(recalled[i], -since_start[i], p.values, errors[i]);
      scale_row(errors[i], beta[i], p.values, updates[i]);
      const Rows row = updates.from(i, 0);
      multiply(1, p.values, {i, by_rows(weights.from(i, 0)), updates, row, row});
    }
  }

  // `next` may be `state`.
  void advance(Rows state, Rows updates, Rows next) {
    if (state.data) scale_row(state.data, since_start[n - 1], p.state_size, next.data);
    for (Index i = 0; i < n; ++i) scale_row(updates[i], until_end[i], p.values, spare[i]);
    multiply(p.key_size, p.values, {n, by_columns(unit), spare, state.data ? next : Rows{}, next});
  }
};

struct Gradients {
  In of_out;
  Out of_mixed, of_beta, of_decay;
};

struct BackwardWorker : Worker {
  using Worker::Worker;
  const Rows upstream = take(kChunk, p.values), of_updates = take(kChunk, p.values),
             updates_turned = take(p.values, kChunk), of_dots = take(2 * kChunk, kChunk),
             of_unit = take(2 * kChunk, p.keys), through_end = take(kChunk, p.keys),
             state_turned = take(p.values, p.keys);
  alignas(kCacheLine) float of_total[kChunk];
  float of_beta[kChunk];

  // `of_end` is the gradient of the state after the chunk; like `state`, it is absent where it would be 0.
  void run(const Gradients& g, Rows state, Rows errors, Rows updates, Rows of_end, bool add) {
    fill_zero(of_total, sizeof of_total);
    through_solve(g, errors, of_end);
    through_states(state, updates, of_end);
    through_dots(updates);
    float later = 0;
    for (Index i = n - 1; i >= 0; --i) {
      g.of_decay.floats()[(first + i) * p.heads + head] = later += of_total[i];
      g.of_beta.floats()[(first + i) * p.heads + head] = of_beta[i];
    }
    for (Index i = 0; i < 2 * n; ++i) {
      const float scale = i < n ? 1 : query_scale();
      add_scaled_row(unit[i], -dot_rows(of_unit[i], unit[i], p.keys) / (scale * scale), p.keys, of_unit[i]);
      scale_row(of_unit[i], inverse_norm[i] * scale, p.keys, of_unit[i]);
      const Index at = (first + i % n) * g.of_mixed.stride[0] + (i < n ? p.key_at(head) : p.query_at(head));
      write_row(of_unit[i], p.key_size, g.of_mixed, at, add);
    }
  }

  // Adds the gradient of the state before the chunk to `of_start`, or sets it. That may be `of_end`.
  void pass_back(Rows of_end, Rows of_start, bool add) {
    if (of_end.data)
      (add ? add_scaled_row : scale_row)(of_end.data, since_start[n - 1], p.state_size, of_start.data);
    const Rows addend = add || of_end.data ? of_start : Rows{};
    multiply(p.key_size, p.values, {2 * n, by_columns(unit), recalled, addend, of_start});
  }

 private:
  // Leaves the gradients of the solve's right side in `of_updates`, and of unit * state in `recalled`.
  void through_solve(const Gradients& g, Rows errors, Rows of_end) {
    if (of_end.data) multiply(n, p.values, {p.key_size, by_rows(unit), of_end, {}, of_updates});
    for (Index i = 0; i < n; ++i) {
      read_row(g.of_out, (first + i) * g.of_out.stride[0] + head * p.value_size, p.value_size, upstream[i]);
      if (of_end.data) scale_row(of_updates[i], until_end[i], p.values, of_updates[i]);
    }
    multiply(n, p.values,
             {n, by_columns(weights.from(n, 0)), upstream, of_end.data ? of_updates : Rows{}, of_updates});
    for (Index i = n - 1; i >= 0; --i) {
      const Rows row = of_updates.from(i, 0);
      multiply(1, p.values, {n - 1 - i, by_columns(weights.from(i + 1, i)), row.from(1, 0), row, row});
      of_beta[i] = dot_rows(row.data, errors[i], p.values);
      scale_row(row.data, beta[i], p.values, spare[i]);
      write_row(spare[i], p.value_size, g.of_mixed, (first + i) * g.of_mixed.stride[0] + p.value_at(head));
      scale_row(spare[i], -since_start[i], p.values, recalled[i]);
      scale_row(upstream[i], since_start[i], p.values, recalled[n + i]);
    }
  }

  void through_states(Rows state, Rows updates, Rows of_end) {
    if (state.data) {
      transpose(state, p.key_size, p.value_size, p.keys, state_turned);
      multiply(2 * n, p.keys, {p.value_size, by_rows(recalled), state_turned, {}, of_unit});
      for (Index i = 0; i < 2 * n; ++i) of_total[i % n] += dot_rows(of_unit[i], unit[i], p.keys);
    } else {
      fill_zero(of_unit.data, 2 * n * p.keys * 4);
    }
    if (!of_end.data) return;
    transpose(of_end, p.key_size, p.value_size, p.keys, state_turned);
    multiply(n, p.keys, {p.value_size, by_rows(updates), state_turned, {}, through_end});
    for (Index i = 0; i < n; ++i) {
      const float moved = until_end[i] * dot_rows(through_end[i], unit[i], p.keys);
      if (i < n - 1) of_total[i] -= moved, of_total[n - 1] += moved;
      add_scaled_row(through_end[i], until_end[i], p.keys, of_unit[i]);
    }
    if (state.data) of_total[n - 1] += since_start[n - 1] * dot_rows(state.data, of_end.data, p.state_size);
  }

  void through_dots(Rows updates) {
    transpose(updates, n, p.value_size, kChunk, updates_turned);
    multiply(n, kChunk, {p.value_size, by_rows(of_updates), updates_turned, {}, of_dots});
    multiply(n, kChunk, {p.value_size, by_rows(upstream), updates_turned, {}, of_dots.from(n, 0)});
    for (Index i = 0; i < n; ++i) {
      Vec for_beta = {}, for_total = {};
      for (Index j = 0; j < kChunk; j += kLanes) {
        const Ints before = lane_index() + int(j) < int(i);
        const Vec left = load(faded[i] + j), of_queries = left * load(of_dots[n + i] + j);
        const Vec of_keys = before ? -left * load(of_dots[i] + j) : Vec{}, both = of_keys * load(dots[i] + j);
        const Vec moved = before ? beta[i] * both + of_queries * load(dots[n + i] + j) : Vec{};
        for_beta += both, for_total += moved;
        store(of_total + j, load(of_total + j) - moved);
        store(of_dots[i] + j, beta[i] * of_keys);
        store(of_dots[n + i] + j, of_queries);
      }
      of_beta[i] += sum_lanes(for_beta), of_total[i] += sum_lanes(for_total);
    }
    multiply(2 * n, p.keys, {n, by_rows(of_dots), unit, of_unit, of_unit});
    multiply(n, p.keys, {2 * n, by_columns(of_dots), unit, of_unit, of_unit});
  }
};

}  // namespace

void delta_rule_forward(int threads, In mixed, In beta, In decay, In chunks, In roots, Out out,
                        Index key_heads) {
  const Problem p(mixed, beta, decay, chunks, roots, key_heads, out.size[2]);
  threads = max<Index>(1, min<Index>(threads, p.trees * p.heads));
  const Scratch workspace(p.workspace_size(), threads), states(p.slots * p.state_size, threads);
  with_team(threads, [&](int thread) {
    Worker w(p, workspace[thread]);
    const Rows updates = w.take(kChunk, p.values);
    const auto after = [&](Index i) {
      return Rows{i < 0 ? nullptr : states[thread] + p.chunks[i].slot * p.state_size, p.values};
    };
    share_uneven(p.trees * p.heads, [&](Index task) {
      const Index tree = task / p.heads, head = task % p.heads;
      for (Index c = p.roots[tree]; c < p.roots[tree + 1]; ++c) {
        w.prepare(p.chunks[c], head);
        const Rows state = after(p.chunks[c].parent), results = w.recalled.from(w.n, 0);
        w.solve(state, 2 * w.n, updates, updates);
        for (Index i = 0; i < w.n && state.data; ++i)
          scale_row(results[i], w.since_start[i], p.values, results[i]);
        multiply(w.n, p.values,
                 {w.n, by_rows(w.weights.from(w.n, 0)), updates, state.data ? results : Rows{}, results});
        for (Index i = 0; i < w.n; ++i)
          write_row(results[i], p.value_size, out, (w.first + i) * out.stride[0] + head * p.value_size);
        if (p.continued(c)) w.advance(state, updates, after(c));
      }
    });
  });
}

void delta_rule_backward(int threads, In mixed, In beta, In decay, In chunks, In roots, In grad_out,
                         Out grad_mixed, Out grad_beta, Out grad_decay, Index key_heads) {
  const Problem p(mixed, beta, decay, chunks, roots, key_heads, grad_out.size[2]);
  const Gradients gradients{grad_out, grad_mixed, grad_beta, grad_decay};
  const Index repeat = p.heads / key_heads, rows_size = kChunk * p.values;
  const Index kept_size = p.state_size + 2 * rows_size;
  threads = max<Index>(1, min<Index>(threads, p.trees * key_heads));
  const Scratch workspace(p.workspace_size(), threads), kept(p.largest * kept_size, threads),
      of_states(p.slots * p.state_size, threads);
  with_team(threads, [&](int thread) {
    BackwardWorker w(p, workspace[thread]);
    const auto of_end = [&](Index i) {
      return Rows{of_states[thread] + p.chunks[i].slot * p.state_size, p.values};
    };
    // Heads that share keys are one task, since they add to the same gradients.
    share_uneven(p.trees * key_heads, [&](Index task) {
      const Index root = p.roots[task / key_heads], end = p.roots[task / key_heads + 1];
      const auto part = [&](Index i, Index at) {
        return Rows{i < 0 ? nullptr : kept[thread] + (i - root) * kept_size + at * rows_size, p.values};
      };
      const auto errors = [&](Index i) { return part(i, 0); };
      const auto updates = [&](Index i) { return part(i, 1); };
      const auto after = [&](Index i) { return part(i, 2); };
      for (Index head = task % key_heads * repeat; head < (task % key_heads + 1) * repeat; ++head) {
        for (Index c = root; c < end; ++c) {
          w.prepare(p.chunks[c], head);
          w.solve(after(p.chunks[c].parent), w.n, errors(c), updates(c));
          if (p.continued(c)) w.advance(after(p.chunks[c].parent), updates(c), after(c));
        }
        fill_zero(of_states[thread], p.slots * p.state_size * 4);
        for (Index c = end - 1; c >= root; --c) {
          const Index parent = p.chunks[c].parent;
          const Rows incoming = p.continued(c) ? of_end(c) : Rows{};
          w.prepare(p.chunks[c], head);
          w.run(gradients, after(parent), errors(c), updates(c), incoming, head % repeat);
          if (parent < 0) continue;
          const bool forks = p.chunks[parent].slot != p.chunks[c].slot;
          w.pass_back(incoming, of_end(parent), forks);
          if (forks && incoming.data) fill_zero(incoming.data, p.state_size * 4);  // for the next to use it
        }
      }
    });
  });
}

}  // namespace fastrl::FASTRL_ISA
