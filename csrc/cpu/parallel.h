// Threads. Built by g++, OpenMP is the runtime that torch has loaded, so the two share one pool.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace fastrl::FASTRL_ISA {

// Runs body(thread) on up to `threads` threads. It must not throw, so allocate beforehand.
template <class Body>
void with_team(int threads, Body body) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num());
#else
  body(0);
#endif
}

inline int team_size() {
#ifdef _OPENMP
  return omp_get_num_threads();
#else
  return 1;
#endif
}

inline int team_member() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

// Inside with_team: gives each thread one run of [0, count), then waits for all.
template <class Body>
void share(Index count, Body body) {
#pragma omp for schedule(static)
  for (Index i = 0; i < count; ++i) body(i);
}

// The same for tasks of uneven cost, handed out one at a time.
template <class Body>
void share_uneven(Index count, Body body) {
#pragma omp for schedule(dynamic)
  for (Index i = 0; i < count; ++i) body(i);
}

// No more threads than there are tasks, or than so few elements repay.
inline int threads_for(int threads, Index tasks, Index elements_each) {
  constexpr Index kElementsPerThread = 8192;
  return max<Index>(1, min<Index>(threads, min(tasks, tasks * elements_each / kElementsPerThread)));
}

template <class Body>
void for_each_row(int threads, Index rows, Index columns, Body body) {
  threads = threads_for(threads, rows, columns);
  if (threads > 1) return with_team(threads, [&](int) { share(rows, body); });
  for (Index row = 0; row < rows; ++row) body(row);
}

}  // namespace fastrl::FASTRL_ISA
